//! Text to token ids and back.

use redpoll::Tokenizer;

use crate::{
    arguments::{CArray, CText, Out, free, given, produce},
    buffer::Buffer,
    error::Status,
    model::Model,
};

#[unsafe(no_mangle)]
extern "C" fn redpoll_model_tokenizer(model: Option<&Model>, tokenizer: Out<'_, Tokenizer>) -> Status {
    produce(tokenizer, || Ok(given(model, "model")?.weights.tokenizer()?.clone()))
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_tokenizer_open(name: CText, tokenizer: Out<'_, Tokenizer>) -> Status {
    produce(tokenizer, || {
        let name = name.path("name")?;
        Ok(if name.as_os_str() == "20b" { Tokenizer::pile() } else { Tokenizer::open(name) }?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn redpoll_tokenizer_encode(
    tokenizer: Option<&Tokenizer>,
    text: CArray<u8>,
    size: usize,
    ids: Out<'_, Buffer>,
) -> Status {
    produce(ids, || {
        // SAFETY: the size came with the pointer.
        let text = unsafe { text.text(size) }?;
        Ok(Buffer::words(given(tokenizer, "tokenizer")?.encode(text)?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn redpoll_tokenizer_decode(
    tokenizer: Option<&Tokenizer>,
    ids: CArray<u32>,
    count: usize,
    text: Out<'_, Buffer>,
) -> Status {
    produce(text, || {
        // SAFETY: the count came with the pointer.
        let ids = unsafe { ids.items(count, "ids") }?;
        Ok(Buffer::text(&given(tokenizer, "tokenizer")?.decode(ids)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_tokenizer_free(tokenizer: Option<Box<Tokenizer>>) {
    free(tokenizer);
}
