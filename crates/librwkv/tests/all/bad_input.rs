//! Damaged files and bad arguments.

use std::{fs, ops::Range, path::PathBuf};

use redpoll_testkit::{LlamaSpec, RwkvSpec, Version};
use tempfile::TempDir;

use crate::library::{Client, model_file, quantize};

/// A sound file, and a place to try damaged copies of it.
struct Bench {
    sound: Vec<u8>,
    input: PathBuf,
    output: PathBuf,
    _folder: TempDir,
}

/// Where one tensor is: its header's words, then its name, then its data.
struct Record {
    words: Range<usize>,
    data: Range<usize>,
}

impl Bench {
    fn new(version: Version) -> Self {
        let spec = RwkvSpec { width: 32, hidden: 32, vocab: 40, layers: 2, ..RwkvSpec::new(version) };
        let folder = TempDir::new().unwrap();
        let [input, output] = ["in", "out"].map(|name| folder.path().join(name));
        Self { sound: fs::read(model_file(spec)).unwrap(), input, output, _folder: folder }
    }

    fn records(&self) -> Vec<Record> {
        let word = |at: usize| u32::from_le_bytes(*self.sound[at..].first_chunk().unwrap()) as usize;
        let (mut records, mut start) = (Vec::new(), 24);
        while start < self.sound.len() {
            let words = start..start + 12 + 4 * word(start);
            let count: usize = words.clone().step_by(4).skip(3).map(word).product();
            let data = words.end + word(start + 4);
            start = data + 4 * count;
            records.push(Record { words, data: data..start });
        }
        records
    }

    fn with_word(&self, at: usize, value: i32) -> Vec<u8> {
        [&self.sound[..at], &value.to_le_bytes(), &self.sound[at + 4..]].concat()
    }

    /// The error with which both loading and quantizing refuse `file`.
    #[track_caller]
    fn refusal(&self, file: &[u8]) -> u32 {
        fs::write(&self.input, file).unwrap();
        fs::write(&self.output, "precious").unwrap();
        let flags = Client::open(&self.input).err().expect("a damaged file was loaded");
        assert_ne!(flags, 0x500, "the library panicked");
        assert_eq!(quantize(&self.input, &self.output, "Q5_1"), Err(flags));
        assert_eq!(fs::read(&self.output).unwrap(), b"precious");
        flags
    }
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    for bench in Version::ALL.map(Bench::new) {
        let cut_at = |len| bench.refusal(&bench.sound[..len]);
        (0..24).for_each(|len| assert_eq!(cut_at(len), 0x204, "{len}"));
        for Record { words, data } in bench.records() {
            assert_eq!(cut_at(words.start), 0x40E);
            assert_eq!([words.start + 1, words.end - 1, data.start - 1].map(cut_at), [0x404; 3]);
            let in_data = if data.end == bench.sound.len() { 0x404 } else { 0x40E };
            assert_eq!([data.start, data.end - 1].map(cut_at), [in_data; 2]);
        }
    }
}

#[test]
fn any_header_field_may_be_absurd() {
    for bench in Version::ALL.map(Bench::new) {
        let tensor_fields = bench.records().into_iter().flat_map(|record| record.words.step_by(4));
        for at in (0..24).step_by(4).chain(tensor_fields) {
            let damaged = [0, -1, i32::MAX].map(|value| bench.with_word(at, value));
            for file in damaged.iter().filter(|&file| *file != bench.sound) {
                bench.refusal(file);
            }
        }
    }
}

#[test]
fn errors_have_the_values_of_rwkv_cpp() {
    let bench = Bench::new(Version::V5_2);
    let [magic, version, vocab, width, layers, dtype, rank, _, tensor_dtype] = std::array::from_fn(|i| 4 * i);
    for (at, value, flags) in [
        (magic, 0, 0x206),
        (version, 102, 0x207),
        (vocab, 41, 0x40B),
        (width, 64, 0x40B),
        (layers, 3, 0x40E),
        (dtype, 4, 0x208),
        (dtype, 99, 0x208),
        (rank, 4, 0x40A),
        (tensor_dtype, 99, 0x408),
    ] {
        assert_eq!(bench.refusal(&bench.with_word(at, value)), flags, "{value} at byte {at}");
    }
    assert_eq!(Client::open(&bench.input.with_file_name("absent")).err(), Some(0x202));
}

#[test]
fn a_llama_is_refused() {
    let folder = TempDir::new().unwrap();
    LlamaSpec::default().build().write(folder.path());
    assert_eq!(Client::open(folder.path()).err(), Some(0x309));
}

#[test]
fn a_refused_evaluation_writes_nothing() {
    let mut client = Client::open(&model_file(RwkvSpec::new(Version::V6))).unwrap();
    client.read(&[1, 2], 1).unwrap();
    let before = (client.state.clone(), client.logits.clone());
    let bad_at_the_end = [vec![7; 600], vec![256]].concat();
    for (tokens, chunk) in [(&[256][..], 1), (&[u32::MAX], 1), (&bad_at_the_end, 8), (&[], 1), (&[1], 0)] {
        assert_eq!(client.read(tokens, chunk), Err(0x100));
        assert!((&client.state, &client.logits) == (&before.0, &before.1));
    }
    client.read(&[255], 1).unwrap();
}
