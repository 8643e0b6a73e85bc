//! `rwkv_quantize_model_file`, and quantizing on load.

use std::{fs, path::Path};

use redpoll::DType;
use redpoll_testkit::{Output, Rng, Rwkv, RwkvSpec, Version, fixtures, mean_kl};
use tempfile::TempDir;

use crate::library::{Client, model_file, quantize};

const FORMATS: [&str; 5] = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"];

fn logits(client: Result<Client, u32>) -> Vec<Vec<f32>> {
    client.unwrap().step_through(&Rng::new(4).tokens(6, 256))
}

#[track_caller]
fn assert_loading_quantizes_alike(input: &Path, format: &str) {
    let folder = TempDir::with_prefix("模型 é").unwrap();
    let output = folder.path().join("Загрузки.bin");
    quantize(input, &output, format).unwrap();
    let on_load = logits(Client::open_with(input, 0, &format.to_lowercase()));
    assert!(on_load == logits(Client::open(&output)), "{input:?} {format}");
    assert!(on_load != logits(Client::open(input)), "{input:?} {format}");
    assert!(on_load == logits(Client::open_with(&output, 0, "Q4_0")), "it was quantized twice");
}

#[test]
fn quantizing_on_load_is_loading_the_quantized_file() {
    for (version, dtype) in Version::ALL.into_iter().zip([DType::F32, DType::F16].into_iter().cycle()) {
        let input = model_file(RwkvSpec { dtype, ..RwkvSpec::new(version) });
        FORMATS.iter().for_each(|format| assert_loading_quantizes_alike(&input, format));
    }
    let wide = model_file(RwkvSpec { width: 256, hidden: 256, layers: 1, ..RwkvSpec::new(Version::V7) });
    ["Q4_K", "Q5_K", "Q6_K"].iter().for_each(|format| assert_loading_quantizes_alike(&wide, format));
}

#[test]
fn other_containers_are_quantized_too() {
    let Some(fixtures) = fixtures() else { return };
    for name in ["pth/rwkv-v4.pth", "pth/rwkv-v6.pth", "pth/rwkv-v7.pth"] {
        assert_loading_quantizes_alike(&fixtures.join(name), "Q5_1");
    }
}

#[test]
fn files_have_the_blocks_sizes_and_quality_of_rwkv_cpp() {
    let Some(fixtures) = fixtures().map(|folder| folder.join("ggmf")) else { return };
    let table: serde_json::Value =
        serde_json::from_slice(&fs::read(fixtures.join("quantized-kl.json")).unwrap()).unwrap();
    let folder = TempDir::new().unwrap();
    let output = folder.path().join("quantized.bin");
    for model in ["4v0-660K", "5v1-730K", "5v2-730K", "7v0-834K"] {
        let fixture = |format| fixtures.join(format!("tiny-rwkv-{model}-{format}.bin"));
        let exact = Output::expected(fixture("FP32"));
        for format in FORMATS {
            quantize(&fixture("FP32"), &output, format).unwrap();
            let theirs = &table[model][format];
            assert_eq!(fs::metadata(&output).unwrap().len(), theirs["file_bytes"], "{model} {format}");
            let kl = mean_kl(&exact.logits, &Client::open(&output).unwrap().step_through(&exact.tokens));
            let ratio = kl / theirs["mean_kl"].as_f64().unwrap();
            println!("{model} {format}: KL {kl:.3e}, {ratio:.3} times rwkv.cpp's");
            assert!(ratio < 1.4, "{model} {format}: {ratio}");
            if format == "Q5_0" {
                assert!(Rwkv::read(&output) == Rwkv::read(fixture(format)), "{model}");
            }
        }
    }
}

#[test]
fn a_failure_changes_no_file() {
    let folder = TempDir::new().unwrap();
    let [input, done, not_finite, output] = ["in", "done", "nan", "out"].map(|name| folder.path().join(name));
    let spec = RwkvSpec::new(Version::V7);
    fs::copy(model_file(spec), &input).unwrap();
    quantize(&input, &done, "q8_0").unwrap();
    // This fault shows only when most of the output has been written.
    let mut model = spec.build();
    model.tensors.get_mut("blocks.2.ffn.value.weight").unwrap().bytes[..4].fill(0xff);
    model.write(&not_finite);
    fs::write(&output, "precious").unwrap();
    let contents = || {
        let files = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
        files
            .map(|path| (path.clone(), fs::read(path).unwrap()))
            .collect::<std::collections::BTreeMap<_, _>>()
    };
    let before = contents();

    for name in ["Q3_K", "FP16", "F32", "Q8_F32", "", "Q4_0 "] {
        assert_eq!(quantize(&input, &output, name), Err(0x108), "{name}");
        assert_eq!(Client::open_with(&input, 0, name).err(), Some(0x108), "{name}");
    }
    assert_eq!(Client::open_with(&input, 1, "Q4_0").err(), Some(0x108));
    assert_eq!(quantize(&done, &output, "Q4_0"), Err(0x200));
    assert_eq!(quantize(&input, &output, "Q4_K"), Err(0x40A), "rows of 64 are not blocks of 256");
    assert_eq!(quantize(&not_finite, &output, "Q4_0"), Err(0x40D));
    assert_eq!(quantize(&folder.path().join("absent"), &output, "Q4_0"), Err(0x202));
    assert_eq!(quantize(&input, &folder.path().join("absent/out"), "Q4_0"), Err(0x202));
    assert_eq!(quantize(&input, folder.path(), "Q4_0"), Err(0x202));
    assert_eq!(quantize(&input, &input, "Q4_0"), Err(0x100));
    assert_eq!(quantize(&input, &folder.path().join("./in"), "Q4_0"), Err(0x100));
    #[cfg(unix)]
    {
        let elsewhere = TempDir::new().unwrap();
        let link = elsewhere.path().join("link");
        std::os::unix::fs::symlink(&input, &link).unwrap();
        assert_eq!(quantize(&link, &input, "Q4_0"), Err(0x100));
    }
    assert!(contents() == before);
}
