//! `redpoll info`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use redpoll::Runner;
use serde_json::{Value, json};

use crate::{
    model::{LoadArgs, Loaded, gpu_use},
    output,
};

/// List this machine's GPUs, and describe a model and the kernels that would run it
#[derive(clap::Args)]
#[command(mut_args(crate::model::hide_speculation))]
pub struct Info {
    /// A file, a folder, or a name on the Hugging Face hub
    model: Option<PathBuf>,
    #[command(flatten)]
    load: LoadArgs,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The same facts as a JSON object, and as named lines.
type Facts = (Value, Vec<(&'static str, String)>);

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
            ("adapter", format!("{}, on {}{note}", adapter.name, adapter.api))
        }));
        rows.extend(adapters.is_empty().then(|| ("adapter", "none".into())));
        Ok(rows.iter().try_for_each(|(name, value)| output::print_line(format!("{name:14}{value}")))?)
    }
}

fn describe(name: &Path, arguments: &LoadArgs) -> Result<Facts> {
    let model = Loaded::new(name, &arguments.budgeted(arguments.options())?)?.model;
    let (info, threads) = (model.info(), Runner::new(&model, arguments.threads).threads());
    let mut object = json!(info);
    object["threads"] = threads.into();
    let weights: Vec<_> =
        info.weight_bytes.iter().map(|&(dtype, bytes)| format!("{} {dtype}", HumanBytes(bytes))).collect();
    let context = match (info.context, info.flat_state_len) {
        (Some(tokens), _) => format!("{tokens} tokens"),
        (None, floats) => {
            format!("unlimited, in a state of {}", HumanBytes(4 * floats.unwrap_or(0) as u64))
        }
    };
    let mut rows = vec![
        ("architecture", info.architecture.into()),
        ("format", info.format.clone()),
        ("parameters", HumanCount(info.parameters).to_string()),
        ("weights", weights.join(", ")),
        ("layers", info.layers.to_string()),
        ("width", info.width.to_string()),
        ("heads", info.heads.to_string()),
        ("vocabulary", format!("{} tokens", info.vocab_size)),
        ("context", context),
        ("kernels", format!("{}, {threads} threads", info.kernels)),
    ];
    rows.extend(gpu_use(info).map(|text| ("gpu", text)));
    Ok((object, rows))
}
