//! Conversations, as values that never change.

use redpoll::Prompt;

use crate::{
    arguments::{CText, Out, free, given, produce},
    buffer::Buffer,
    error::{Failure, Status, attempt},
    model::Model,
    stream::{Sequel, Stream},
};

/// `redpoll_conversation`.
#[derive(Clone)]
pub struct Conversation {
    model: Model,
    pub turns: redpoll::Conversation,
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_conversation_new(
    model: Option<&Model>,
    opening: CText,
    out: Out<'_, Conversation>,
) -> Status {
    produce(out, || {
        let (model, opening) = (given(model, "model")?.clone(), opening.json("messages")?);
        let opening = if opening.is_null() { Vec::new() } else { Prompt::messages_from_json(&opening)? };
        Ok(Conversation { turns: redpoll::Conversation::new(&model.weights, opening), model })
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_conversation_reply(
    conversation: Option<&Conversation>,
    messages: CText,
    options: CText,
    stream: Out<'_, Stream>,
) -> Status {
    produce(stream, || {
        let conversation = given(conversation, "conversation")?;
        let mut next = conversation.clone();
        for message in messages.messages()? {
            next.turns.push(message);
        }
        let request = next.turns.request(&options.generate_options()?)?;
        Ok(Stream::generating(&conversation.model, request, Some(Sequel::Conversation(next))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_stream_conversation(stream: Option<&Stream>, out: Out<'_, Conversation>) -> Status {
    produce(out, || match given(stream, "stream")?.sequel() {
        Some(Sequel::Conversation(conversation)) => Ok(conversation.clone()),
        _ => Err(Failure::argument("the stream has not completed a conversation's reply")),
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_conversation_clone(
    conversation: Option<&Conversation>,
    out: Out<'_, Conversation>,
) -> Status {
    produce(out, || given(conversation, "conversation").cloned())
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_conversation_messages(
    conversation: Option<&Conversation>,
    out: Out<'_, Buffer>,
) -> Status {
    produce(out, || {
        let messages = given(conversation, "conversation")?.turns.messages();
        Ok(Buffer::json(&Prompt::Messages(messages.into())))
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_conversation_save(conversation: Option<&Conversation>, path: CText) -> Status {
    attempt(|| Ok(given(conversation, "conversation")?.turns.save(path.path("path")?)?))
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_conversation_load(
    model: Option<&Model>,
    path: CText,
    out: Out<'_, Conversation>,
) -> Status {
    produce(out, || {
        let model = given(model, "model")?.clone();
        Ok(Conversation { turns: redpoll::Conversation::load(&model.weights, path.path("path")?)?, model })
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_conversation_free(conversation: Option<Box<Conversation>>) {
    free(conversation);
}
