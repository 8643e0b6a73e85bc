//! Hugging Face folders: a `config.json`, and weights in one file or in shards.

pub(crate) mod decoder;
mod encoder;
mod rwkv;

use std::{collections::BTreeSet, path::Path};

use self::decoder::Decoder;
use crate::{
    Architecture, Checkpoint, Error, Format, Summary, Tensors,
    detect::detect,
    error::{Quoted, Result, ensure, error},
    pytorch,
    rwkv::dialect::blinkdl_name,
    safetensors,
    settings::{Settings, is_inside},
    source::Source,
    tensor::ByName,
};

const RWKV_TYPES: [&str; 5] = ["rwkv", "rwkv5", "rwkv6", "rwkv7", "rwkv7_native"];

/// Older versions of `transformers` saved the integers 0, 1, 2, … among the weights.
pub(crate) fn is_position_list(name: &str) -> bool {
    name.ends_with(".position_ids")
}

/// The kinds of network that a `model_type` can name.
enum Kind {
    Rwkv(&'static str),
    Decoder,
    Encoder,
}

impl Kind {
    fn of(settings: &Settings) -> Result<Self> {
        settings.allow_only("quantization_config", &[])?;
        let stated = settings.need("model_type", Settings::text)?;
        match RWKV_TYPES.into_iter().find(|&name| name == stated) {
            Some(name) => Ok(Self::Rwkv(name)),
            None if encoder::MODEL_TYPES.contains(&stated) => Ok(Self::Encoder),
            None if decoder::model_types().any(|name| name == stated) => Ok(Self::Decoder),
            None => Err(unknown_type(settings)),
        }
    }
}

fn unknown_type(settings: &Settings) -> Error {
    settings.not_among(
        "model_type",
        RWKV_TYPES.into_iter().chain(decoder::model_types()).chain(encoder::MODEL_TYPES),
    )
}

/// Judges a model from the content of its `config.json`. An error says why it cannot run.
pub fn check_config(json: &[u8]) -> Result<Summary> {
    let settings = Settings::parse("config.json", json)?;
    match Kind::of(&settings)? {
        Kind::Rwkv(name) => rwkv::refuse_variants(&settings).map(|()| Summary::rwkv(name)),
        Kind::Encoder => Ok(Summary::of(Architecture::Encoder(encoder::config(&settings)?))),
        Kind::Decoder => {
            let Decoder { config, tied, .. } = Decoder::read(&settings)?;
            let head = if tied { 0 } else { config.vocab as u64 * config.width as u64 };
            let summary = Summary::of(Architecture::Decoder(config));
            Ok(Summary { parameters: summary.parameters.saturating_add(head), ..summary })
        }
    }
}

/// The named tensors of a safetensors or PyTorch file.
pub(crate) fn open_weights(path: &Path) -> Result<(Format, Tensors)> {
    let source = Source::open(path)?;
    let weights = detect(&source).and_then(|format| match format {
        Format::Safetensors => Ok((format, safetensors::read(&source)?)),
        Format::PyTorch => Ok((format, pytorch::read(&source)?)),
        _ => Err(error!(BadMagic, "this is a {format} file, not a safetensors or PyTorch one")),
    });
    weights.map_err(|error| error.in_file(path))
}

/// The weights under one of the standard names, if `folder` has any.
pub(crate) fn find_weights(folder: &Path) -> Result<Option<(Format, Tensors)>> {
    for name in ["model.safetensors", "pytorch_model.bin"] {
        let (single, index) = (folder.join(name), folder.join(format!("{name}.index.json")));
        if single.exists() {
            return open_weights(&single).map(Some);
        } else if index.exists() {
            return open_shards(folder, &Settings::open(&index)?).map(Some);
        }
    }
    Ok(None)
}

fn open_shards(folder: &Path, index: &Settings) -> Result<(Format, Tensors)> {
    let map = index.need("weight_map", Settings::section)?;
    let shards = map.keys().map(|name| map.need(name, Settings::text)).collect::<Result<BTreeSet<_>>>()?;
    let (mut format, mut tensors) = (Format::Safetensors, Tensors::new());
    for shard in shards {
        ensure!(is_inside(shard), Invalid, "the index names a shard outside the folder: {}", Quoted(shard));
        let path = folder.join(shard);
        let part;
        (format, part) = open_weights(&path)?;
        for (name, tensor) in part {
            tensors.add(name, tensor).map_err(|error| error.in_file(&path))?;
        }
    }
    map.keys().filter(|name| !is_position_list(name)).try_for_each(|name| tensors.require(name).map(drop))?;
    Ok((format, tensors))
}

/// The model that `tensors` make with the `config.json` in `folder`, which only RWKV can do without.
pub(crate) fn read(folder: Option<&Path>, format: Format, mut tensors: Tensors) -> Result<Checkpoint> {
    // `torch.compile` wraps each module that it is given.
    tensors.rename(|name| name.replace("_orig_mod.", ""))?;
    // BlinkDL's files have no settings, so any beside them belong to something else.
    let folder = folder.filter(|_| !tensors.contains_key("emb.weight"));
    let settings =
        folder.map(|folder| Settings::open_if_present(&folder.join("config.json"))).transpose()?.flatten();
    let architecture = match settings.zip(folder) {
        Some((settings, folder)) => match Kind::of(&settings)? {
            Kind::Rwkv(_) => Architecture::Rwkv(rwkv::import(&mut tensors, format, &settings)?),
            Kind::Encoder => Architecture::Encoder(encoder::import(&mut tensors, &settings, folder)?),
            Kind::Decoder => {
                let decoder = Decoder::read(&settings)?;
                decoder.adopt(&mut tensors)?;
                Architecture::Decoder(decoder.config)
            }
        },
        None => {
            let has = |part: &str| tensors.keys().any(|name| blinkdl_name(name).contains(part));
            if !has("emb.weight") {
                ensure!(!has(".lora"), MissingTensor, "this is a LoRA adapter, not a whole model");
                ensure!(!has("time_state"), MissingTensor, "this is a tuned state, not a whole model");
                return Err(error!(
                    MissingTensor,
                    "it has no RWKV embedding, and no config.json is beside it"
                ));
            }
            Architecture::Rwkv(rwkv::import(&mut tensors, format, &Settings::default())?)
        }
    };
    Ok(Checkpoint::new(format, architecture, tensors))
}
