//! Bytes that the caller owns.

use std::ffi::c_void;

use serde::Serialize;

/// `redpoll_buffer`. It is stored as words for their alignment, and a zero byte follows its content.
pub struct Buffer {
    words: Vec<u32>,
    size: usize,
}

impl Buffer {
    pub fn text(text: &str) -> Self {
        let (whole, rest) = text.as_bytes().as_chunks();
        let mut last = [0; 4];
        last[..rest.len()].copy_from_slice(rest);
        let words = whole.iter().copied().chain([last]).map(u32::from_ne_bytes).collect();
        Self { words, size: text.len() }
    }

    pub fn json(value: &impl Serialize) -> Self {
        Self::text(&serde_json::json!(value).to_string())
    }

    pub fn words(words: impl IntoIterator<Item = u32>) -> Self {
        let words: Vec<_> = words.into_iter().chain([0]).collect();
        Self { size: size_of_val(&words[1..]), words }
    }

    pub fn floats(floats: impl IntoIterator<Item = f32>) -> Self {
        Self::words(floats.into_iter().map(f32::to_bits))
    }
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_buffer_data(buffer: Option<&Buffer>) -> *const c_void {
    buffer.map_or(&[0][..], |buffer| &buffer.words).as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_buffer_size(buffer: Option<&Buffer>) -> usize {
    buffer.map_or(0, |buffer| buffer.size)
}

#[unsafe(no_mangle)]
extern "C" fn redpoll_buffer_free(_: Option<Box<Buffer>>) {}
