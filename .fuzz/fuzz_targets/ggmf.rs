#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| redpoll_fuzz::exercise_as(data, 0, b"fmgg"));
