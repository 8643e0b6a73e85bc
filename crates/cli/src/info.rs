//! `redpoll info`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use redpoll::{
    DType, ModelKind, Runner,
    store::{self, Description},
};
use serde_json::{Map, Value, json};

use crate::{
    model::{LoadArgs, Loaded, gpu_use},
    output,
};

/// List this machine's GPUs, and describe a model without downloading its weights
#[derive(clap::Args)]
#[command(mut_args(crate::model::hide_speculation))]
pub struct Info {
    /// A file, a folder, a short name, or a name on the Hugging Face hub
    model: Option<PathBuf>,
    #[command(flatten)]
    load: LoadArgs,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// Named lines, of which those with no text are left out.
type Rows = Vec<(&'static str, Option<String>)>;

impl Info {
    pub fn run(self) -> Result<()> {
        let (mut object, mut rows) = match &self.model {
            Some(name) => describe(name, &self.load)?,
            None => (json!({}), Vec::new()),
        };
        let adapters = redpoll::adapters();
        if self.json {
            object["adapters"] = (adapters.iter())
                .map(|adapter| json!({"name": adapter.name, "api": adapter.api, "software": adapter.is_software}))
                .collect();
            return Ok(output::print_json(&object)?);
        }
        rows.extend(adapters.iter().map(|adapter| {
            let note =
                if adapter.is_software { "; software, used only with REDPOLL_GPU=software" } else { "" };
            ("adapter", Some(format!("{}, on {}{note}", adapter.name, adapter.api)))
        }));
        rows.push(("adapter", adapters.is_empty().then(|| "none".into())));
        let mut lines = rows.into_iter().filter_map(|(name, text)| Some(format!("{name:14}{}", text?)));
        Ok(lines.try_for_each(output::print_line)?)
    }
}

/// The same facts as a JSON object, and as lines. A model on disk is loaded, which shows how it would run.
fn describe(name: &Path, arguments: &LoadArgs) -> Result<(Value, Rows)> {
    let mut facts = store::describe(name)?;
    if !facts.is_stored {
        if arguments.threads != 0 {
            facts.threads = arguments.threads;
        }
        let bytes = facts.files.iter().map(|(_, bytes)| *bytes).fold(0, u64::saturating_add);
        let mut object = object_of(&facts);
        object["download_bytes"] = bytes.into();
        let mut rows = vec![("name", Some(facts.name.clone()))];
        rows.extend(rows_of(&facts));
        rows.push(("download", Some(format!("{}, which `redpoll pull` fetches", HumanBytes(bytes)))));
        return Ok((object, rows));
    }

    let model = Loaded::new(name, &arguments.budgeted(arguments.options())?)?.model;
    let (info, threads) = (model.info(), Runner::new(&model, arguments.threads).threads());
    // The options may have changed these.
    facts.architecture = Some(info.architecture.into());
    facts.weight_bytes.clone_from(&info.weight_bytes);
    facts.context = info.context;

    let mut object = object_of(&facts);
    for (name, value) in json!(info).as_object().into_iter().flatten() {
        object[name] = value.clone();
    }
    object["threads"] = threads.into();
    let state = info.flat_state_len.filter(|_| info.context.is_none());
    let mut rows = rows_of(&facts);
    rows.extend([
        (
            "context",
            state.map(|floats| format!("unlimited, in a state of {}", HumanBytes(4 * floats as u64))),
        ),
        ("heads", Some(info.heads.to_string())),
        ("kernels", Some(format!("{}, {threads} threads", info.kernels))),
        ("gpu", gpu_use(info)),
    ]);
    Ok((object, rows))
}

fn object_of(facts: &Description) -> Value {
    let by_type = |sizes: &[(DType, u64)]| -> Map<_, _> {
        sizes.iter().map(|(dtype, bytes)| (dtype.to_string(), json!(bytes))).collect()
    };
    let mixers: Map<_, _> = facts.mixers.iter().map(|(name, count)| (name.clone(), json!(count))).collect();
    json!({
        "name": facts.name,
        "stored": facts.is_stored,
        "architecture": facts.architecture,
        "kind": facts.kind.map(ModelKind::name),
        "parameters": facts.parameters,
        "weight_bytes": by_type(&facts.weight_bytes),
        "widened_bytes": by_type(&widened(facts)),
        "layers": facts.layers,
        "mixers": mixers,
        "experts": facts.experts.map(|(chosen, count)| json!({"chosen": chosen, "count": count})),
        "pooling": facts.pooling,
        "width": facts.width,
        "heads": facts.heads,
        "format": facts.format,
        "kernels": facts.kernels,
        "threads": facts.threads,
        "vocab_size": facts.vocab_size,
        "context": facts.context,
    })
}

fn rows_of(facts: &Description) -> Rows {
    let by_type = |sizes: &[(DType, u64)]| {
        let parts: Vec<_> =
            sizes.iter().map(|&(dtype, bytes)| format!("{} {dtype}", HumanBytes(bytes))).collect();
        (!parts.is_empty()).then(|| parts.join(", "))
    };
    let purpose = |kind| match kind {
        ModelKind::Embedding => "embedding, for `redpoll embed`",
        ModelKind::Reranker => "reranker, for `redpoll rerank`",
        kind => kind.name(),
    };
    let mixers: Vec<_> = facts.mixers.iter().map(|(name, count)| format!("{count} {name}")).collect();
    let layers = |count| match &facts.mixers[..] {
        [(only, _)] => format!("{count}, all {only}"),
        _ => format!("{count}: {}", mixers.join(", ")),
    };
    let in_memory = |&(dtype, bytes): &(DType, u64)| dtype.loaded_bytes(bytes);
    let memory = HumanBytes(facts.weight_bytes.iter().map(in_memory).fold(0, u64::saturating_add));
    let cost = |sizes| format!("to {sizes} while loading, so the weights take {memory} of memory");
    vec![
        ("architecture", facts.architecture.clone()),
        ("format", facts.format.clone()),
        ("kind", facts.kind.map(|kind| purpose(kind).into())),
        ("pooling", facts.pooling.clone()),
        ("parameters", facts.parameters.map(|count| HumanCount(count).to_string())),
        ("weights", by_type(&facts.weight_bytes)),
        ("widened", by_type(&widened(facts)).map(cost)),
        ("layers", facts.layers.map(layers)),
        ("experts", facts.experts.map(|(chosen, count)| format!("{chosen} of {count} for each token"))),
        ("width", facts.width.map(|width| width.to_string())),
        ("vocabulary", facts.vocab_size.map(|tokens| format!("{tokens} tokens"))),
        ("context", facts.context.map(|tokens| format!("{tokens} tokens"))),
    ]
}

/// The types that take more memory than they do in the file, with what they take.
fn widened(facts: &Description) -> Vec<(DType, u64)> {
    facts
        .weight_bytes
        .iter()
        .filter_map(|&(dtype, bytes)| Some((dtype, dtype.widened_bytes(bytes)?)))
        .collect()
}
