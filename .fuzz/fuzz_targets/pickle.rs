//! The input is the `data.pkl` of a sound archive.
#![no_main]

use std::io::{Cursor, Write};

use redpoll_formats::Checkpoint;
use zip::{ZipWriter, write::SimpleFileOptions};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let storages = (0..80).map(|key| (format!("data/{key}"), &[0; 128][..]));
    for (name, bytes) in storages.chain([("data.pkl".to_owned(), data)]) {
        zip.start_file(format!("archive/{name}"), SimpleFileOptions::default()).unwrap();
        zip.write_all(bytes).unwrap();
    }
    redpoll_fuzz::exercise(Checkpoint::from_bytes(zip.finish().unwrap().into_inner()));
});
