//! `redpoll run`.

use std::{
    io::{self, IsTerminal},
    ops::ControlFlow,
};

use anyhow::{Result, bail};
use redpoll::{Request, Scheduler};

use crate::{
    input,
    model::ModelArgs,
    output::{self, Printer},
    sampling::SamplingArgs,
    text::PromptArgs,
};

/// Answer a prompt, or continue a text
#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    model: ModelArgs,
    /// The prompt; without it, or with `-`, it is read from stdin
    prompt: Option<String>,
    /// Print one JSON object instead of streaming the text
    #[arg(long)]
    json: bool,
    /// Add each token's log-probability to the JSON, with the N likeliest alternatives
    #[arg(long, value_name = "N", requires = "json")]
    logprobs: Option<usize>,
    #[command(flatten)]
    text: PromptArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
}

impl Run {
    pub fn run(self) -> Result<()> {
        let prompt = self.text.prompt(&self.prompt_text()?);
        let options = SamplingArgs::combine(&[&self.sampling], |text| self.text.prompt(text))?;
        let model = self.text.load(&self.model)?;
        let request = Request::new(&model, prompt, &options.logprobs(self.logprobs))?;

        let (mut printer, mut written) = (Printer::new(), Ok(()));
        let completion = Scheduler::new(&model, self.model.threads).run(request, |event| {
            if !self.json && written.is_ok() {
                written = printer.show(&event);
            }
            if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        written.and(printer.finish())?;
        let completion = completion?;
        if self.json {
            output::print_json(&output::completion_json(&completion))?;
        }
        output::note(output::timings(&completion));
        Ok(())
    }

    fn prompt_text(&self) -> Result<String> {
        let text = match self.prompt.as_deref() {
            None if io::stdin().is_terminal() => {
                bail!("there is no prompt: give one after the model, or pipe it in")
            }
            None | Some("-") if self.text.raw => input::stdin_text()?,
            // The line ends belong to the pipe, not to the message.
            None | Some("-") => input::stdin_text()?.replace("\r\n", "\n").trim_end_matches('\n').into(),
            Some(text) => text.into(),
        };
        if text.is_empty() && !self.text.raw {
            bail!("the prompt is empty");
        }
        Ok(text)
    }
}
