//! `redpoll convert` and `redpoll perplexity`.

use std::{fs, path::Path};

use redpoll::{DType, LoadOptions, Model, Runner};
use redpoll_testkit::{LlamaSpec, Rwkv, RwkvSpec, Tensor, Version, argmax, mean_kl};
use tempfile::TempDir;

use crate::support::{Finish, names, redpoll, rwkv};

const TEXT: &str = "Größe matters.\nA second line, 第二行.\nAnd a third.";

fn convert(input: &impl AsRef<Path>, output: &Path, args: &[&str]) -> std::process::Command {
    redpoll("convert", input.as_ref(), &[&[output.to_str().unwrap()], args].concat())
}

fn logits(path: impl AsRef<Path>, quant: Option<DType>) -> Vec<f32> {
    let model = Model::open(path, &LoadOptions::default().quant(quant)).unwrap();
    Runner::new(&model, 1).eval(&mut model.new_state().unwrap(), &[3, 200, 17, 99]).unwrap().to_vec()
}

#[test]
fn a_converted_file_gives_the_logits_of_quantizing_on_load() {
    let scratch = TempDir::new().unwrap();
    let folder = scratch.path().join("模型 é/Загрузки");
    fs::create_dir_all(&folder).unwrap();
    let types = [DType::F16, DType::Q4_K, DType::Q5_1, DType::Q8_0, DType::Q4_0];
    for (version, dtype) in Version::ALL.into_iter().zip(types) {
        let input = RwkvSpec { width: 256, hidden: 256, layers: 2, ..RwkvSpec::new(version) }.build().file();
        for name in if version >= Version::V6 { &["out.bin", "out.GGUF"][..] } else { &["out.bin"] } {
            convert(&input, &folder.join(name), &["--quant", &dtype.to_string()]).text("");
            assert!(logits(folder.join(name), None) == logits(&input, Some(dtype)), "{version:?} {name}");
        }
    }
}

#[test]
fn a_calibration_text_gives_the_same_file_however_it_was_saved() {
    let (scratch, input) = (TempDir::new().unwrap(), LlamaSpec::default().build().folder());
    let clean = format!("{TEXT}\n").repeat(8);
    let files = [clean.clone(), format!("\u{feff}{}\r\n\r\n", clean.replace('\n', "\r\n"))].map(|text| {
        let (path, output) = (scratch.path().join("text.txt"), scratch.path().join("out.gguf"));
        fs::write(&path, text).unwrap();
        convert(&input, &output, &["--quant", "r4", "--calibrate", path.to_str().unwrap()]).text("");
        fs::read(output).unwrap()
    });
    assert!(files[0] == files[1]);
    let output = scratch.path().join("other.gguf");
    convert(&input, &output, &["--quant", "Q4_0", "--calibrate", "absent.txt"]).fails("", &["absent.txt"]);
    convert(&input, &output, &["--quant", "Q4_0", "--calibrate", "-"]).fails("Hi", &["2 tokens", "256"]);
    assert!(!output.exists());
}

#[test]
fn a_round_trip_is_the_same_model_to_an_independent_reader() {
    let (scratch, reference) = (TempDir::new().unwrap(), RwkvSpec::new(Version::V6).build());
    let (gguf, back) = (scratch.path().join("a.gguf"), scratch.path().join("b.bin"));
    convert(&reference.file(), &gguf, &[]).text("");
    convert(&gguf, &back, &[]).text("");
    assert!(reference.run(&[1, 2, 3]) == Rwkv::read(&back).run(&[1, 2, 3]));
}

#[test]
fn gguf_carries_the_tokenizer_and_the_template() {
    let scratch = TempDir::new().unwrap();
    let output = scratch.path().join("model.gguf");
    for input in [LlamaSpec::default().build().folder(), rwkv(65_536)] {
        convert(&input, &output, &[]).text("");
        let answer = |model: &Path| {
            redpoll("run", model, &["Hi é", "--json", "--temperature=0", "--max-tokens=8"]).json("")
        };
        assert_eq!(answer(&output), answer(input.path()));
    }
}

#[test]
fn a_model_with_no_known_tokenizer_converts_with_a_warning() {
    let (input, scratch) = (rwkv(300), TempDir::new().unwrap());
    let output = scratch.path().join("model.gguf");
    let run = convert(&input, &output, &[]).finish("");
    assert!(run.status.success() && String::from_utf8(run.stderr).unwrap().contains("no vocabulary"));
    assert!(logits(&output, None) == logits(&input, None));
    convert(&input, &output, &["--tokenizer", "world"]).fails("", &["tokenizer", "300"]);
}

#[test]
fn a_failed_conversion_leaves_everything_as_it_was() {
    let scratch = TempDir::new().unwrap();
    let (output, good) = (scratch.path().join("old.bin"), RwkvSpec::new(Version::V4).build());
    good.write(&output);
    let before = fs::read(&output).unwrap();
    let with = |name: &str, shape: &[usize], value: f32| {
        let mut model = good.clone();
        model
            .tensors
            .insert(name.into(), Tensor::new(shape, DType::F32, &vec![value; shape.iter().product()]));
        model.file()
    };
    convert(&output, &output, &[]).fails("", &["is the input"]);
    convert(&scratch, &output, &[]).fails("", &["is the input"]);
    convert(&with("blocks.1.extra", &[4], 0.0), &output, &[]).fails("", &["blocks.1.extra"]);
    convert(&with("blocks.1.att.key.weight", &[32, 64], 0.0), &output, &[])
        .fails("", &["att.key.weight", "shape"]);
    convert(&with("head.weight", &[256, 64], f32::NAN), &output, &["--quant=Q8_0"])
        .fails("", &["head.weight", "finite"]);
    convert(&LlamaSpec::default().build().folder(), &output, &[]).fails("", &["only RWKV"]);
    convert(&good.file(), &output, &["--quant=bf16"]).fails("", &["BF16"]);
    convert(&good.file(), &scratch.path().join("new.gguf"), &[]).fails("", &["GGUF"]);
    convert(&good.file(), &scratch.path().join("new.pth"), &[]).fails("", &[".gguf", ".bin"]);
    assert!(fs::read(&output).unwrap() == before);
    assert_eq!(names(scratch.path()), ["old.bin"]);
}

fn mean_loss(logits: &[Vec<f32>], targets: &[u32]) -> f64 {
    let loss = |(row, &target): (&Vec<f32>, &u32)| {
        row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() - f64::from(row[target as usize])
    };
    logits.iter().zip(targets).map(loss).sum::<f64>() / targets.len() as f64
}

#[test]
fn perplexity_and_kl_match_the_references() {
    let [model, other] = [Version::V7, Version::V4].map(|version| RwkvSpec::new(version).build());
    let (file, other_file, tokens) =
        (model.file(), other.file(), TEXT.bytes().map(u32::from).collect::<Vec<_>>());
    let (inputs, targets) = (&tokens[..tokens.len() - 1], &tokens[1..]);
    for window in [1000, 20] {
        let run = |model: &Rwkv| {
            inputs.chunks(window).flat_map(|inputs| model.run(inputs).logits).collect::<Vec<_>>()
        };
        let (ours, theirs) = (run(&model), run(&other));
        let agreeing = ours.iter().zip(&theirs).filter(|(a, b)| argmax(a) == argmax(b)).count();
        let args =
            ["-", "--json", "--against", other_file.to_str().unwrap(), "--window", &window.to_string()];
        let report = redpoll("perplexity", &file, &args).json(TEXT);
        for (key, expected) in [
            ("tokens", targets.len() as f64),
            ("perplexity", mean_loss(&ours, targets).exp()),
            ("bits_per_byte", mean_loss(&ours, targets) / 2f64.ln()),
            ("reference_perplexity", mean_loss(&theirs, targets).exp()),
            ("mean_kl", mean_kl(&theirs, &ours)),
            ("top1_agreement", agreeing as f64 / targets.len() as f64),
        ] {
            assert!(
                (report[key].as_f64().unwrap() - expected).abs() <= 1e-5 * expected,
                "{key}: {report} for {expected}"
            );
        }
        for line_end in ["\r\n", "\r"] {
            let saved = format!("\u{feff}{}", TEXT.replace('\n', line_end));
            assert_eq!(redpoll("perplexity", &file, &args).json(saved), report);
        }
    }
    let report =
        redpoll("perplexity", &file, &["-", "--json", "--against", file.to_str().unwrap()]).json(TEXT);
    assert_eq!((report["mean_kl"].as_f64(), report["top1_agreement"].as_f64()), (Some(0.0), Some(1.0)));
}

#[test]
fn perplexity_refuses_what_it_cannot_measure() {
    let (model, llama) = (rwkv(256), LlamaSpec { context: 16, ..LlamaSpec::default() }.build().folder());
    redpoll("perplexity", model.path(), &["-"]).fails("a", &["too short"]);
    redpoll("perplexity", model.path(), &["-"]).fails(b"ab\xff", &["UTF-8"]);
    redpoll("perplexity", model.path(), &["-", "--against", llama.path().to_str().unwrap()])
        .fails(TEXT, &["256", "258"]);
    redpoll("perplexity", llama.path(), &["-", "--window=17"]).fails(TEXT, &["17", "16"]);
    // A text longer than the context is read in windows.
    assert_eq!(redpoll("perplexity", llama.path(), &["-", "--json"]).json(TEXT)["tokens"], TEXT.len() - 1);
}
