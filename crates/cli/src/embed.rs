//! `redpoll embed` and `rerank`.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};
use redpoll::{Embedder, Pooling, Reranker};
use serde::Serialize;

use crate::{
    input::Input,
    model::{Loaded, ModelArgs},
    output, progress,
    text::TokenizerArg,
};

/// The most lines that are computed together, and the most floats in their results.
const GROUP_LINES: usize = 256;
const GROUP_FLOATS: usize = 4 << 20;

/// Print a vector for each line of text, as a JSON array; `null` for a blank line
#[derive(clap::Args)]
#[command(mut_args(crate::model::hide_speculation))]
pub struct Embed {
    #[command(flatten)]
    model: ModelArgs,
    /// The lines; without it, or with `-`, they are read from stdin
    file: Option<PathBuf>,
    /// What a chat model makes of a line: the mean of its final hidden states, the last one, or RWKV's whole state
    #[arg(long, value_name = "mean|last|state", default_value = "mean")]
    pooling: Pooling,
    /// Cut a line that is longer than the model's context, instead of refusing it
    #[arg(long)]
    truncate: bool,
    #[command(flatten)]
    tokenizer: TokenizerArg,
}

impl Embed {
    pub fn run(self) -> Result<()> {
        let input = read(self.file.as_deref())?;
        let Loaded { engine, model } = self.tokenizer.load(&self.model)?;
        let embedder = |texts: &[&str]| {
            let build = if self.truncate { Embedder::truncating } else { Embedder::new };
            build(&model, texts.to_vec(), self.pooling)
        };
        // A tokenizer or a pooling that the model lacks is no line's fault.
        model.tokenizer()?;
        let group = (GROUP_FLOATS / embedder(&[])?.vector_len()).clamp(1, GROUP_LINES);
        let embed = |texts: &[&str]| engine.embed(embedder(texts)?).wait();
        for_each_line(&input, group, embed, |_, _, vector| output::print_json(&vector))?.check()
    }
}

/// Score each line of text against a query, and print a line of JSON for each, the best first
#[derive(clap::Args)]
#[command(mut_args(crate::model::hide_speculation))]
pub struct Rerank {
    #[command(flatten)]
    model: ModelArgs,
    /// What the lines should answer
    query: String,
    /// The lines; without it, or with `-`, they are read from stdin
    file: Option<PathBuf>,
    /// Print only the best N
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// Cut a line that does not fit in the model's context with the query, instead of refusing it
    #[arg(long)]
    truncate: bool,
    #[command(flatten)]
    tokenizer: TokenizerArg,
}

#[derive(Serialize)]
struct Scored<'a> {
    line: usize,
    score: f32,
    text: &'a str,
}

impl Rerank {
    pub fn run(self) -> Result<()> {
        ensure!(!self.query.trim().is_empty(), "the query is empty");
        let input = read(self.file.as_deref())?;
        let Loaded { engine, model } = self.tokenizer.load(&self.model)?;
        let reranker = |texts: &[&str]| Reranker::new(&model, &self.query, texts, self.truncate);
        // A model of another kind, or one with no tokenizer, is no line's fault.
        reranker(&[])?;
        model.tokenizer()?;
        let mut rows = Vec::new();
        let rerank = |texts: &[&str]| engine.rerank(reranker(texts)?).wait();
        let tally = for_each_line(&input, GROUP_LINES, rerank, |line, text, score| {
            rows.extend(score.map(|score| Scored { line, score, text }));
            Ok(())
        })?;
        rows.sort_by(|a, b| b.score.total_cmp(&a.score));
        rows.iter().take(self.top.unwrap_or(usize::MAX)).try_for_each(output::print_json)?;
        tally.check()
    }
}

fn read(file: Option<&Path>) -> Result<Input> {
    if file.is_none() && io::stdin().is_terminal() {
        bail!("there is no text: name a file, or pipe it in");
    }
    Input::read(file.unwrap_or("-".as_ref()))
}

struct Tally {
    lines: usize,
    failed: usize,
}

impl Tally {
    fn check(self) -> Result<()> {
        ensure!(self.failed == 0, "{} of {} lines failed", self.failed, self.lines);
        Ok(())
    }
}

/// Computes the lines `group` at a time, and hands `take` each one's number, text and result, in order.
/// A line that is blank has no result. Nor has one that fails, which is reported.
fn for_each_line<'a, T>(
    input: &'a Input,
    group: usize,
    compute: impl Fn(&[&str]) -> redpoll::Result<Vec<T>>,
    mut take: impl FnMut(usize, &'a str, Option<T>) -> io::Result<()>,
) -> Result<Tally> {
    let lines: Vec<_> = input.lines().collect();
    let mut tally = Tally { lines: lines.len(), failed: 0 };
    let mut progress = progress::Lines::new(0, lines.len());
    for group in lines.chunks(group) {
        let readable = group.iter().filter_map(|(_, text)| text.as_ref().ok().copied());
        let texts: Vec<_> = readable.filter(|text| !text.trim().is_empty()).collect();
        let mut together = compute(&texts).map(Vec::into_iter);
        progress.bar.suspend(|| {
            group.iter().try_for_each(|(number, text)| {
                let result = match (text, &mut together) {
                    (Err(error), _) => Err(error.to_string()),
                    (Ok(text), _) if text.trim().is_empty() => Ok(None),
                    (Ok(_), Ok(results)) => Ok(results.next()),
                    // One by one, so that a bad line costs only its own result.
                    (Ok(text), Err(_)) => {
                        compute(&[text]).map(|mut one| one.pop()).map_err(|error| error.to_string())
                    }
                };
                if let Err(error) = &result {
                    output::note(format!("line {number}: {error}"));
                    tally.failed += 1;
                }
                take(*number, text.as_ref().unwrap_or(&""), result.unwrap_or(None))
            })
        })?;
        progress.set(group[group.len() - 1].0);
    }
    Ok(tally)
}
