//! Hugging Face folders: a `config.json`, and weights in one file or in shards.

mod llama;
mod rwkv;

use std::{
    collections::BTreeSet,
    path::{Component, Path},
};

use crate::{
    Architecture, Checkpoint, Format, Tensors,
    detect::detect,
    error::{Quoted, Result, ensure, error},
    pytorch,
    rwkv::dialect::blinkdl_name,
    safetensors,
    settings::Settings,
    source::Source,
    tensor::ByName,
};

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
        let inside = Path::new(shard)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(inside, Invalid, "the index names a shard outside the folder: {}", Quoted(shard));
        let path = folder.join(shard);
        let part;
        (format, part) = open_weights(&path)?;
        for (name, tensor) in part {
            tensors.add(name, tensor).map_err(|error| error.in_file(&path))?;
        }
    }
    map.keys().try_for_each(|name| tensors.require(name).map(drop))?;
    Ok((format, tensors))
}

/// The model that `tensors` make with the `config.json` in `folder`, which only Llama requires.
pub(crate) fn read(folder: Option<&Path>, format: Format, mut tensors: Tensors) -> Result<Checkpoint> {
    // BlinkDL's files have no settings, so any beside them belong to something else.
    let folder = folder.filter(|_| !tensors.contains_key("emb.weight"));
    let settings =
        folder.map(|folder| Settings::open_if_present(&folder.join("config.json"))).transpose()?.flatten();
    let architecture = match settings {
        Some(settings) => {
            settings.allow_only("quantization_config", &[])?;
            match settings.need("model_type", Settings::text)? {
                "llama" | "mistral" => Architecture::Llama(llama::import(&mut tensors, &settings)?),
                "rwkv" | "rwkv5" | "rwkv6" | "rwkv7" | "rwkv7_native" => {
                    Architecture::Rwkv(rwkv::import(&mut tensors, format, &settings)?)
                }
                _ => return Err(settings.unsupported("model_type")),
            }
        }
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
