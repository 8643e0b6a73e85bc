//! `redpoll info`.

use std::io::{self, Write};

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use redpoll::Runner;
use serde_json::{Map, json};

use crate::{model::ModelArgs, output};

/// Describe a model, and the kernels that would run it
#[derive(clap::Args)]
pub struct Info {
    #[command(flatten)]
    model: ModelArgs,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Info {
    pub fn run(self) -> Result<()> {
        let model = self.model.load()?;
        let (info, threads) = (model.info(), Runner::new(&model, self.model.threads).threads());
        if self.json {
            let weights = info.weight_bytes.iter().map(|(dtype, bytes)| (dtype.to_string(), json!(bytes)));
            return Ok(output::print_json(&json!({
                "architecture": info.architecture,
                "format": info.format,
                "parameters": info.parameters,
                "weight_bytes": weights.collect::<Map<_, _>>(),
                "layers": info.layers,
                "width": info.width,
                "heads": info.heads,
                "vocab_size": info.vocab_size,
                "context": info.context,
                "flat_state_len": info.flat_state_len,
                "kernels": info.kernels,
                "threads": threads,
            }))?);
        }
        let weights: Vec<_> = info
            .weight_bytes
            .iter()
            .map(|&(dtype, bytes)| format!("{} {dtype}", HumanBytes(bytes)))
            .collect();
        let context = match (info.context, info.flat_state_len) {
            (Some(tokens), _) => format!("{tokens} tokens"),
            (None, floats) => {
                format!("unlimited, in a state of {}", HumanBytes(4 * floats.unwrap_or(0) as u64))
            }
        };
        let rows = [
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
        Ok(rows.iter().try_for_each(|(name, value)| writeln!(io::stdout(), "{name:14}{value}"))?)
    }
}
