//! `redpoll run`.

use std::{
    io::{self, IsTerminal},
    ops::ControlFlow,
    path::PathBuf,
    sync::atomic::AtomicBool,
};

use anyhow::{Result, bail};
use clap::{ArgGroup, value_parser};
use redpoll::{FinishReason, GenerateOptions, Request};

use crate::{
    batch::{self, Batch},
    cache::CacheArgs,
    input::{self, Input},
    model::ModelArgs,
    output,
    sampling::SamplingArgs,
    text::PromptArgs,
};

/// Answer a prompt, or continue a text
#[derive(clap::Args)]
#[command(group(ArgGroup::new("prints_json").args(["json", "batch"]).multiple(true)))]
pub struct Run {
    #[command(flatten)]
    model: ModelArgs,
    /// The prompt; without it, or with `-`, it is read from stdin
    prompt: Option<String>,
    /// Print one JSON object instead of streaming the text
    #[arg(long)]
    json: bool,
    /// Add each token's log-probability to the JSON, with the N likeliest alternatives
    #[arg(long, value_name = "N", requires = "prints_json")]
    logprobs: Option<usize>,
    /// Answer in JSON that is valid under the JSON Schema in this file
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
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
    cache: CacheArgs,
}

impl Run {
    pub fn run(mut self) -> Result<()> {
        let base = self.base_options()?;
        let Some(path) = &self.batch else { return self.run_one(base) };
        let input = Input::read(path)?;
        let lines = batch::lines(&input)?;
        // Loading can take minutes.
        let results =
            self.output.as_deref().map(|path| batch::open_results(path, self.resume, &lines)).transpose()?;
        let model = self.text.load(&self.model)?;
        // A bad option is no line's fault.
        Request::new(&model, self.text.wrap("?"), &self.sampling.apply(base.clone()))?;
        let scheduler = self.cache.scheduler(&model, self.model.threads, false)?;
        let batch = Batch { model: &model, text: &self.text, sampling: &self.sampling, base };
        batch.run(&lines, results, scheduler.max_batch(self.parallel.into()), self.parallel.into())
    }

    /// The options that a line of a batch cannot change.
    fn base_options(&self) -> Result<GenerateOptions> {
        let options = GenerateOptions::default().logprobs(self.logprobs);
        let Some(path) = &self.schema else { return Ok(options) };
        let others_read_stdin = match &self.batch {
            Some(batch) => batch == "-",
            None => matches!(self.prompt.as_deref(), None | Some("-")),
        };
        if path == "-" && others_read_stdin {
            bail!("the schema and the prompt cannot both come from stdin");
        }
        Ok(options.json_schema(input::text(path)?))
    }

    fn run_one(mut self, base: GenerateOptions) -> Result<()> {
        let (text, model) = (self.prompt_text()?, self.text.load(&self.model)?);
        let options = SamplingArgs::combine_over(base, &[&self.sampling], |text| self.text.wrap(text))?;
        let request = Request::new(&model, self.text.prompt(&text)?, &options)?;
        let mut scheduler = self.cache.scheduler(&model, self.model.threads, true)?;
        let completion = if self.json {
            let completion = scheduler.run(request, |_| ControlFlow::Continue(()))?;
            let mut report = redpoll::internal::json::completion(&completion);
            report["gpu_layers"] = model.info().gpu_layers.into();
            output::print_json(&report)?;
            completion
        } else {
            output::stream(&mut scheduler, request, &AtomicBool::new(false))?
        };
        if completion.finish_reason == FinishReason::Length && !self.json {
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
