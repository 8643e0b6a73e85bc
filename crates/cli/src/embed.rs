//! `redpoll embed`.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use anyhow::{Result, anyhow, bail};
use redpoll::{Pooling, Runner};
use serde_json::Value;

use crate::{input::Input, model::ModelArgs, output, progress, text::TokenizerArg};

/// The lines whose vectors are computed, and held in memory, together.
const GROUP: usize = 16;

/// Print a vector for each line of text, as a JSON array; `null` for a blank line
#[derive(clap::Args)]
pub struct Embed {
    #[command(flatten)]
    model: ModelArgs,
    /// The lines; without it, or with `-`, they are read from stdin
    file: Option<PathBuf>,
    /// What to make of a line
    #[arg(long, default_value = "mean")]
    pooling: PoolingArg,
    #[command(flatten)]
    tokenizer: TokenizerArg,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PoolingArg {
    /// The mean of its tokens' final hidden states, scaled to length 1
    Mean,
    /// Its last token's, scaled to length 1
    Last,
    /// RWKV's whole state after it, in librwkv's layout
    State,
}

impl Embed {
    pub fn run(self) -> Result<()> {
        if self.file.is_none() && io::stdin().is_terminal() {
            bail!("there is no text: name a file after the model, or pipe it in");
        }
        let file = Input::read(self.file.as_deref().unwrap_or("-".as_ref()))?;
        let pooling = match self.pooling {
            PoolingArg::Mean => Pooling::Mean,
            PoolingArg::Last => Pooling::Last,
            PoolingArg::State => Pooling::State,
        };
        let mut runner = Runner::new(&self.tokenizer.load(&self.model, None)?, self.model.threads);
        // A tokenizer or a pooling that the model lacks is no line's fault.
        runner.model().tokenizer()?;
        runner.embed([""; 0], pooling)?;

        let lines: Vec<_> = file.lines().collect();
        let (bar, mut failed) = (progress::bar(lines.len() as u64, "{pos}/{len}"), 0);
        for group in lines.chunks(GROUP) {
            let vectors = embed(&mut runner, pooling, group).unwrap_or_else(|_| {
                // One by one, so that a bad line costs only its own vector.
                let alone = |line @ (number, _): &(usize, Result<&str>)| {
                    embed(&mut runner, pooling, std::slice::from_ref(line)).unwrap_or_else(|error| {
                        bar.suspend(|| output::note(format!("line {number}: {error}")));
                        failed += 1;
                        vec![Value::Null]
                    })
                };
                group.iter().flat_map(alone).collect()
            });
            bar.suspend(|| vectors.iter().try_for_each(output::print_json))?;
            bar.inc(group.len() as u64);
        }
        if failed > 0 {
            bail!("{failed} of {} lines failed", lines.len());
        }
        Ok(())
    }
}

/// A value for each line.
fn embed(runner: &mut Runner, pooling: Pooling, lines: &[(usize, Result<&str>)]) -> Result<Vec<Value>> {
    let texts = lines
        .iter()
        .map(|(_, line)| line.as_ref().copied().map_err(|error| anyhow!("{error}")))
        .collect::<Result<Vec<_>>>()?;
    let has_text = |text: &&str| !text.trim().is_empty();
    let mut vectors = runner.embed(texts.iter().copied().filter(has_text), pooling)?.into_iter();
    let value = |text| match has_text(text).then(|| vectors.next()).flatten() {
        Some(vector) => vector.into_iter().map(redpoll::internal::json::number).collect(),
        None => Value::Null,
    };
    Ok(texts.iter().map(value).collect())
}
