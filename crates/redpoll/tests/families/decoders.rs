//! Logits from folders, from llama.cpp's files and from ours.

use redpoll::{LoadOptions, Model, Output, Runner, Segment};
use redpoll_testkit::Recorded;

use crate::{assert_close, converted, open_exact};

#[track_caller]
fn assert_gives_recorded_logits(model: &Model, recorded: &Recorded) {
    let mut state = model.new_state().unwrap();
    let mut runner = Runner::new(model, 2);
    let outputs =
        runner.forward(&mut [Segment::new(&mut state, &recorded.tokens, Output::AllLogits)]).unwrap();
    let rows =
        outputs.get(0).chunks(model.info().vocab_size).skip(Recorded::STRIDE - 1).step_by(Recorded::STRIDE);
    assert_close(&recorded.results, &rows.map(<[f32]>::to_vec).collect::<Vec<_>>(), 1e-4, recorded.name);
}

#[test]
fn folders_give_the_logits_of_transformers() {
    for recorded in Recorded::DECODERS.map(Recorded::named) {
        assert_gives_recorded_logits(&open_exact(recorded.folder()), &recorded);
    }
}

#[test]
fn so_do_the_files_of_llama_cpps_converter() {
    let mut families = Vec::new();
    for recorded in Recorded::DECODERS.map(Recorded::named) {
        let Some(file) = recorded.converted_by_llama_cpp() else { continue };
        let model = open_exact(file);
        assert_gives_recorded_logits(&model, &recorded);
        families.push(model.info().architecture);
    }
    assert_eq!(
        families,
        ["qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "smollm3", "gemma3", "lfm2", "ernie4_5"]
    );
}

#[test]
fn so_do_our_own_files() {
    for recorded in Recorded::DECODERS.map(Recorded::named) {
        match converted(recorded.folder(), &LoadOptions::default()) {
            Err(error) if recorded.name == "qwen3-moe-mixed" => {
                assert!(error.to_string().contains("layers without experts"), "{error}");
            }
            file => assert_gives_recorded_logits(&open_exact(file.unwrap()), &recorded),
        }
    }
}
