//! RWKV's states, as values that never change.

use redpoll::Transcript;

use crate::{
    arguments::{CArray, CText, Out, free, given, produce},
    buffer::Buffer,
    error::{Failure, Status},
    model::Model,
    stream::{Sequel, Stream},
};

/// `redpoll_state`.
#[derive(Clone)]
pub struct State {
    model: Model,
    pub transcript: Transcript,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn redpoll_state_new(
    model: Option<&Model>,
    floats: CArray<f32>,
    count: usize,
    state: Out<'_, State>,
) -> Status {
    produce(state, || {
        let model = given(model, "model")?.clone();
        // SAFETY: the count came with the pointer.
        let flat = Some(unsafe { floats.items(count, "floats") }?).filter(|_| !floats.is_null());
        Ok(State { transcript: Transcript::new(&model.weights, flat)?, model })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn redpoll_state_generate(
    state: Option<&State>,
    text: CArray<u8>,
    size: usize,
    options: CText,
    stream: Out<'_, Stream>,
) -> Status {
    produce(stream, || {
        let State { model, transcript } = given(state, "state")?;
        // SAFETY: the size came with the pointer.
        let text = unsafe { text.text(size) }?;
        let (request, transcript) = transcript.request(text, &options.generate_options()?)?;
        Ok(Stream::generating(
            model,
            request,
            Some(Sequel::State(State { model: model.clone(), transcript })),
        ))
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_stream_state(stream: Option<&Stream>, state: Out<'_, State>) -> Status {
    produce(state, || match given(stream, "stream")?.sequel() {
        Some(Sequel::State(state)) => Ok(state.clone()),
        _ => Err(Failure::argument("the stream has not completed a state's text")),
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_state_export(state: Option<&State>, floats: Out<'_, Buffer>) -> Status {
    produce(floats, || {
        let State { model, transcript } = given(state, "state")?;
        Ok(Buffer::floats(model.engine.with_runner(&model.weights, |runner| transcript.flat_state(runner))?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_state_hidden(state: Option<&State>, floats: Out<'_, Buffer>) -> Status {
    produce(floats, || {
        let State { model, transcript } = given(state, "state")?;
        Ok(Buffer::floats(model.engine.with_runner(&model.weights, |runner| transcript.hidden(runner))?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_state_free(state: Option<Box<State>>) {
    free(state);
}
