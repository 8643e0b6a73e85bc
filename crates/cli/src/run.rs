//! `redpoll run`.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    sync::atomic::AtomicBool,
};

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, value_parser};
use redpoll::{FinishReason, GenerateOptions, Request};
use serde_json::{Value, json};

use crate::{
    batch::{self, Batch},
    cache::CacheArgs,
    input::{self, Input},
    model::{Loaded, ModelArgs},
    output,
    sampling::{RequestArgs, SamplingArgs},
    text::PromptArgs,
};

/// Answer a prompt, or continue a text
#[derive(clap::Args)]
#[command(
    group(ArgGroup::new("prints_json").args(["json", "batch"]).multiple(true)),
    mut_arg("logprobs", |flag| flag.requires("prints_json")),
    mut_arg("prompt_logprobs", |flag| flag.requires("prints_json")),
)]
pub struct Run {
    #[command(flatten)]
    model: ModelArgs,
    /// The prompt; without it, or with `-`, it is read from stdin
    prompt: Option<String>,
    /// Print one JSON object instead of streaming the text
    #[arg(long)]
    json: bool,
    /// Run a JSON Lines file of prompts together, and print a line of JSON for each
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    batch: Option<PathBuf>,
    /// Write the batch's results to this file, which must be new or empty
    #[arg(long, short, value_name = "FILE", requires = "batch")]
    output: Option<PathBuf>,
    /// Keep the results that are in that file, and run the lines after them
    #[arg(long, requires = "output")]
    resume: bool,
    /// Lines of the batch that run at once
    #[arg(long, value_name = "N", default_value_t = 16, requires = "batch", value_parser = value_parser!(u16).range(1..=1024))]
    parallel: u16,
    #[command(flatten)]
    text: PromptArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    request: RequestArgs,
    #[command(flatten)]
    cache: CacheArgs,
}

impl Run {
    pub fn run(self) -> Result<()> {
        let options = self.options()?;
        match self.batch.clone() {
            Some(path) => self.run_batch(&Input::read(&path)?, options),
            None => self.run_one(&options),
        }
    }

    fn options(&self) -> Result<GenerateOptions> {
        let mut stdin_is_taken = match &self.batch {
            Some(batch) => batch == "-",
            None => matches!(self.prompt.as_deref(), None | Some("-")),
        };
        let mut request = self.request.clone();
        for name in ["json_schema", "tools"] {
            let Some(Value::String(path)) = request.0.get(name).cloned() else { continue };
            ensure!(
                !(path == "-" && stdin_is_taken),
                "only one of the prompt, the schema and the tools can come from stdin"
            );
            stdin_is_taken |= path == "-";
            let value = serde_json::from_str(&input::text(path.as_ref())?)
                .with_context(|| format!("{path} is not JSON"))?;
            request.0.insert(name.into(), value);
        }
        self.text.options_over(request.options()?, self.sampling.0.clone())
    }

    fn load(&mut self) -> Result<Loaded> {
        let options = self.model.engine_options(&self.text.language)?;
        self.text.load(&self.model, &options.cache(self.cache.options()).max_batch(self.parallel.into()))
    }

    fn run_batch(mut self, input: &Input, options: GenerateOptions) -> Result<()> {
        let lines = batch::lines(input)?;
        // Loading can take minutes.
        let results =
            self.output.as_deref().map(|path| batch::open_results(path, self.resume, &lines)).transpose()?;
        let Loaded { engine, model } = self.load()?;
        // A bad option is no line's fault.
        self.text.check(&model, &options)?;
        let batch = Batch { engine, model, text: &self.text, options, parallel: self.parallel.into() };
        batch.run(&lines, results)
    }

    fn run_one(mut self, options: &GenerateOptions) -> Result<()> {
        let text = self.prompt_text()?;
        // No later prompt could use it.
        self.cache.cache_size.get_or_insert(0);
        let Loaded { engine, model } = self.load()?;
        let stream = engine.submit(Request::new(&model, self.text.prompt(&text)?, options)?);
        let completion =
            if self.json { stream.finish()? } else { output::show(stream, &AtomicBool::new(false))? };
        if self.json {
            let mut report = json!(completion);
            report["gpu_layers"] = model.info().gpu_layers.into();
            output::print_json(&report)?;
        } else if completion.finish_reason == FinishReason::Length {
            output::note(output::LIMIT_REACHED);
        }
        output::note(output::timings(&completion));
        Ok(())
    }

    fn prompt_text(&self) -> Result<String> {
        Ok(match self.prompt.as_deref() {
            None if io::stdin().is_terminal() => {
                bail!("there is no prompt: give one after the model, or pipe it in")
            }
            None | Some("-") if self.text.raw => input::text("-".as_ref())?,
            // The line ends belong to the pipe, not to the message.
            None | Some("-") => Input::read("-".as_ref())?.text_with_lf()?.trim_end_matches('\n').into(),
            Some(text) => text.into(),
        })
    }
}
