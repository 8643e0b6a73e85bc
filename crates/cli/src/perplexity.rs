//! `redpoll perplexity`.

use std::{
    f64::consts::LN_2,
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, Result};
use redpoll::{Comparison, LoadOptions, Runner};
use serde_json::json;

use crate::{
    input::{self, Input},
    model::{Loaded, ModelArgs},
    output::print_json,
    progress,
    text::TokenizerArg,
};

/// Measure how well a model predicts a text, and how far it is from another model
#[derive(clap::Args)]
#[command(mut_args(crate::model::hide_speculation))]
pub struct Perplexity {
    #[command(flatten)]
    model: ModelArgs,
    /// The text, or - for stdin
    text_file: PathBuf,
    /// Compare with this model, which is loaded as it is: --quant, --lora and --state are not applied to it
    #[arg(long, value_name = "MODEL")]
    against: Option<PathBuf>,
    /// Start afresh after this many tokens [default: 2048 or the context; never if there is none]
    #[arg(long, value_name = "N")]
    window: Option<usize>,
    #[command(flatten)]
    tokenizer: TokenizerArg,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Perplexity {
    pub fn run(self) -> Result<()> {
        let text =
            Input::read(&self.text_file)?.text_with_lf().with_context(|| input::name(&self.text_file))?;
        let threads = self.model.threads;
        let mut runner = Runner::new(&self.tokenizer.load(&self.model)?.model, threads);
        let options = self
            .model
            .budgeted(LoadOptions::default().threads(threads).on_download(progress::downloads()))?;
        let reference = self.against.map(|name| Loaded::new(&name, &options)).transpose()?;
        let mut reference = reference.map(|loaded| Runner::new(&loaded.model, threads));

        let bar = progress::bar(0, "{pos}/{len} tokens");
        let judgement =
            redpoll::perplexity(&mut runner, reference.as_mut(), &text, self.window, |done, total| {
                bar.set_length(total as u64);
                bar.set_position(done as u64);
            })?;
        drop(bar);

        let bits_per_byte = judgement.loss / LN_2 * judgement.tokens as f64 / judgement.bytes as f64;
        let mut figures = vec![
            ("tokens", json!(judgement.tokens), judgement.tokens.to_string()),
            ("perplexity", json!(judgement.loss.exp()), format!("{:.4}", judgement.loss.exp())),
            ("bits_per_byte", json!(bits_per_byte), format!("{bits_per_byte:.4}")),
        ];
        if let Some(Comparison { reference_loss, kl, top_agreement, .. }) = judgement.comparison {
            figures.extend([
                ("reference_perplexity", json!(reference_loss.exp()), format!("{:.4}", reference_loss.exp())),
                ("mean_kl", json!(kl), format!("{kl:.3e} nats")),
                ("top1_agreement", json!(top_agreement), format!("{:.2}%", 100.0 * top_agreement)),
            ]);
        }
        if self.json {
            return Ok(print_json(
                &figures.into_iter().map(|(key, value, _)| (key, value)).collect::<serde_json::Value>(),
            )?);
        }
        for (key, _, shown) in figures {
            writeln!(io::stdout(), "{:22}{shown}", key.replace('_', " "))?;
        }
        Ok(())
    }
}
