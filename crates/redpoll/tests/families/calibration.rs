//! Calibration and the rotated types in every kind of layer.

use std::{fs, ops::ControlFlow};

use redpoll::{DType, LoadOptions, Model, Output, Runner, Segment};
use redpoll_formats::{Architecture, Checkpoint, Format, Metadata, Tensor, check_config, gguf};
use redpoll_testkit::{Recorded, Rng, relative_error};
use tempfile::TempDir;

use crate::{bits, converted};

/// Letters, which the recorded tokenizer knows.
pub fn text() -> String {
    Rng::new(1).tokens(1500, 16).iter().flat_map(|&letter| [char::from(b'a' + letter as u8), ' ']).collect()
}

/// A model with the settings of a recorded one, but wide enough to be rotated.
fn widened(name: &'static str) -> Checkpoint {
    let mut recorded = Recorded::named(name);
    for key in
        ["hidden_size", "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"]
    {
        recorded.config()[key] = 64.into();
    }
    let summary = check_config(recorded.files["config.json"].to_string().as_bytes()).unwrap();
    let Some(Architecture::Decoder(config)) = summary.architecture else { unreachable!() };
    let mut rng = Rng::new(2);
    let tensors = config.tensor_shapes().map(|(name, shape)| {
        let len = shape.iter().product();
        let values = match shape[..] {
            [_, columns] => rng.normals(len, 0.5 / (columns as f32).sqrt()),
            _ if name.ends_with(".decay") => rng.uniforms(len, -0.5, -0.01),
            _ => rng.uniforms(len, 0.5, 1.5),
        };
        (name, Tensor::from_f32(&shape, &values))
    });
    let tensors = tensors.collect();
    Checkpoint::new(Format::Gguf, Architecture::Decoder(config), tensors)
}

#[test]
fn each_kind_of_layer_is_calibrated_and_survives_its_file() {
    let scratch = TempDir::new().unwrap();
    let (original, tokenizer) = (scratch.path().join("model.gguf"), scratch.path().join("tokenizer.json"));
    fs::write(&tokenizer, Recorded::named("bert-mean").files["tokenizer.json"].to_string()).unwrap();
    let tokens = Rng::new(3).tokens(40, 32);
    let logits = |model: &Model| {
        let mut state = model.new_state().unwrap();
        let segment = Segment::new(&mut state, &tokens, Output::AllLogits);
        Runner::new(model, 2).forward(&mut [segment]).unwrap().get(0).to_vec()
    };
    for name in ["qwen3-moe", "qwen3.5-moe", "gemma3", "lfm2"] {
        gguf::write(&widened(name), &Metadata::new(), &original, |_| ControlFlow::Continue(())).unwrap();
        let options = LoadOptions::default().quant(DType::R5).calibrate_on(&text());
        let on_load = Model::open(&original, &options).unwrap();
        assert_eq!(
            on_load.info().weight_bytes.iter().find(|(dtype, _)| dtype.is_quantized()).unwrap().0,
            DType::R5
        );
        let from_file =
            Model::open(converted(&original, &options).unwrap(), &LoadOptions::default()).unwrap();
        assert!(bits(&logits(&from_file)) == bits(&logits(&on_load)), "{name}");

        let exact = logits(&Model::open(&original, &LoadOptions::default()).unwrap());
        let q4 = logits(&Model::open(&original, &LoadOptions::default().quant(DType::Q4_0)).unwrap());
        let (ours, four_bits) = (relative_error(&exact, &logits(&on_load)), relative_error(&exact, &q4));
        assert!(ours < 0.8 * four_bits, "{name}: {ours} against {four_bits}");
    }
}
