//! Small models of every family, with the results that `transformers` gave for them.
//!
//! `recorded/record.py` defines the models and makes the files that this module reads.

use std::{
    fs,
    path::{Path, PathBuf},
};

use redpoll_core::DType;
use serde_json::{Map, Value, from_value};
use tempfile::TempDir;

use crate::{Rng, Tensor, Tensors, safetensors};

/// A model as a Hugging Face folder has it. Tests may edit it before writing it.
#[derive(Clone, Debug)]
pub struct Recorded {
    /// One of [`Recorded::DECODERS`] or [`Recorded::ENCODERS`].
    pub name: &'static str,
    /// The folder's JSON files by path, `config.json` among them.
    pub files: Map<String, Value>,
    /// The weights, in F32. F16 holds them exactly too.
    pub tensors: Tensors,
    /// What a decoder read.
    pub tokens: Vec<u32>,
    /// What a reranker compared the texts with.
    pub query: String,
    /// What an encoder read. The last text is too long, and was cut.
    pub texts: Vec<String>,
    /// A decoder's logits after every [`Recorded::STRIDE`] tokens, or an encoder's result for each text.
    pub results: Vec<Vec<f32>>,
}

impl Recorded {
    /// Between them, they use every setting of every family.
    pub const DECODERS: [&str; 13] = [
        "mistral",
        "qwen2",
        "qwen2-window",
        "qwen3",
        "qwen3-moe",
        "qwen3-moe-mixed",
        "qwen3.5",
        "qwen3.5-moe",
        "smollm3",
        "gemma3",
        "gemma3-vision",
        "lfm2",
        "ernie4.5",
    ];
    /// Two embedding models, then two rerankers.
    pub const ENCODERS: [&str; 4] = ["bert-mean", "bert-first", "bert-rerank", "roberta-rerank"];
    /// Tokens between two recorded rows of logits.
    pub const STRIDE: usize = 10;

    /// The model of that name.
    pub fn named(name: &'static str) -> Self {
        let mut record: Value = serde_json::from_slice(&fs::read(path(name, "json")).unwrap()).unwrap();
        let shapes = record["tensors"].as_object().unwrap().iter();
        let tensors = shapes.map(|(name, shape)| {
            (name.clone(), weights(name, &from_value::<Vec<_>>(shape.clone()).unwrap()))
        });
        Self {
            name,
            tensors: tensors.collect(),
            files: from_value(record["files"].take()).unwrap(),
            tokens: from_value(record["tokens"].take()).unwrap_or_default(),
            query: from_value(record["query"].take()).unwrap_or_default(),
            texts: from_value(record["texts"].take()).unwrap_or_default(),
            results: from_value(record["results"].take()).unwrap(),
        }
    }

    /// The settings of its text part.
    pub fn config(&mut self) -> &mut Value {
        let config = &mut self.files["config.json"];
        if config.get("text_config").is_some() { &mut config["text_config"] } else { config }
    }

    /// Writes the model's files into `folder`, creating it if need be.
    pub fn write(&self, folder: impl AsRef<Path>) {
        for (name, content) in &self.files {
            let path = folder.as_ref().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content.to_string()).unwrap();
        }
        safetensors::write(
            &folder.as_ref().join("model.safetensors"),
            &self.tensors.iter().collect::<Vec<_>>(),
        );
    }

    /// Writes a folder that is deleted when the result is dropped.
    pub fn folder(&self) -> TempDir {
        let folder = TempDir::new().unwrap();
        self.write(&folder);
        folder
    }

    /// The F16 file that llama.cpp's converter made of the folder, if it can express the model.
    pub fn converted_by_llama_cpp(&self) -> Option<PathBuf> {
        Some(path(self.name, "gguf")).filter(|path| path.exists())
    }
}

fn path(name: &str, extension: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("recorded/{name}.{extension}"))
}

/// As `weights` in `record.py`.
fn weights(name: &str, shape: &[usize]) -> Tensor {
    let hash = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let mut rng = Rng::new(name.bytes().fold(0xcbf2_9ce4_8422_2325, hash));
    let centre = match name.to_lowercase() {
        name if name.ends_with("norm.weight") => 1.0,
        name if name.ends_with("a_log") => -2.0,
        _ => 0.0,
    };
    let values: Vec<f32> =
        (0..shape.iter().product()).map(|_: usize| centre + (rng.below(21) as f32 - 10.0) / 32.0).collect();
    Tensor::new(shape, DType::F32, &values)
}
