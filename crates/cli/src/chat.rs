//! `redpoll chat`.

use std::{
    env,
    io::{self, BufRead, IsTerminal, Write},
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Context, Result, bail};
use redpoll::{Conversation, FinishReason, GenerateOptions, Message, Model, Request, Scheduler};
use rustyline::{Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers, error::ReadlineError};

use crate::{
    cache::CacheArgs,
    input,
    model::ModelArgs,
    output::{self, note},
    sampling::SamplingArgs,
    text::PromptArgs,
};

const HELP: &str = r#"/reset       forget every turn
/retry       answer the last turn again
/undo        forget the last turn and its answer
/save FILE   save the conversation
/load FILE   go on from a saved conversation
/help        show this
/exit        leave; so does Ctrl-D

Ctrl-C stops an answer. For several lines, press Alt-Enter, end a line with \, or put them
between lines of """. To start a message with /, type it twice."#;

/// Set by Ctrl-C.
static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Talk to a model. Without a terminal, answer each line of stdin
#[derive(clap::Args)]
pub struct Chat {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    text: PromptArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    cache: CacheArgs,
}

struct Session<'a> {
    args: &'a Chat,
    model: Model,
    scheduler: Scheduler,
    conversation: Conversation,
    options: GenerateOptions,
    /// Added to the seed, or a retry would only repeat the answer.
    retries: u64,
    has_left: bool,
}

impl Chat {
    pub fn run(mut self) -> Result<()> {
        let model = self.text.load(&self.model)?;
        let options = SamplingArgs::combine(&[&self.sampling], |text| self.text.wrap(text))?;
        // A bad option should not wait for the first message.
        Request::new(&model, self.text.wrap("?"), &options)?;
        let mut session = Session {
            args: &self,
            scheduler: self.cache.scheduler(&model, self.model.threads, false)?,
            conversation: if self.text.raw {
                Conversation::raw(&model, "")
            } else {
                Conversation::new(&model, self.text.opening())
            },
            model,
            options,
            retries: 0,
            has_left: false,
        };
        if io::stdin().is_terminal() { session.converse() } else { session.answer_lines() }
    }
}

impl Session<'_> {
    fn converse(&mut self) -> Result<()> {
        // Prompts and echo go to the terminal even when the answers are piped elsewhere.
        let config = Config::builder().behavior(rustyline::Behavior::PreferTerm).build();
        let mut editor = DefaultEditor::with_config(config)?;
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed))?;
        note("Type /help for commands, and Ctrl-D to leave.");
        while !self.has_left {
            match read_message(&mut editor) {
                Ok(text) => {
                    editor.add_history_entry(&text)?;
                    self.take(Ok(&text), "error")?;
                    note("");
                }
                Err(ReadlineError::Interrupted) => {}
                Err(ReadlineError::Eof) => break,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn answer_lines(&mut self) -> Result<()> {
        let mut failed = 0;
        for (number, line) in (1..).zip(io::stdin().lock().split(b'\n')) {
            let line = line.context("cannot read stdin")?;
            if number == 1 && matches!(line[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
                bail!("the input is UTF-16; save it as UTF-8");
            }
            let text =
                input::text(&line).map(|text| text.trim_start_matches('\u{feff}').trim_end_matches('\r'));
            failed += usize::from(!self.take(text, &format!("line {number}"))?);
            if self.has_left {
                break;
            }
        }
        if failed > 0 {
            bail!("{failed} of the lines failed");
        }
        Ok(())
    }

    /// Acts on a line, and returns whether that worked. Only a failure to write ends the session.
    fn take(&mut self, line: Result<&str>, label: &str) -> Result<bool> {
        match line.and_then(|line| self.obey(line)) {
            Err(error) if !error.is::<io::Error>() => {
                note(format!("{label}: {error:#}"));
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    fn obey(&mut self, line: &str) -> Result<()> {
        let (word, rest) = line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), ""));
        // A path such as /usr/bin is not a command.
        let command = word.strip_prefix('/').filter(|name| name.chars().all(|c| c.is_ascii_alphabetic()));
        match (command, rest.trim()) {
            _ if word.is_empty() => {}
            (None, _) => {
                let text = line.strip_prefix('/').filter(|rest| rest.starts_with('/')).unwrap_or(line);
                self.say(self.conversation.clone(), self.args.text.filled(text))?;
            }
            (Some("reset"), "") => {
                self.conversation.reset();
                note("The conversation is new.");
            }
            (Some("retry"), "") => {
                let mut before = self.conversation.clone();
                let text = before.undo().context("there is no turn to retry")?;
                self.retries += 1;
                self.say(before, text)?;
            }
            (Some("undo"), "") => {
                self.conversation.undo().context("there is no turn to undo")?;
                note("The last turn is forgotten.");
            }
            (Some(name @ ("save" | "load")), "") => bail!("/{name} needs a file"),
            (Some("save"), file) => {
                self.conversation.save(path(file))?;
                note(format!("Saved {}.", path(file).display()));
            }
            (Some("load"), file) => {
                self.conversation = Conversation::load(&self.model, path(file))?;
                note(format!("Loaded {} messages.", self.conversation.messages().len()));
            }
            (Some("help"), "") => HELP.lines().for_each(note),
            (Some("exit" | "quit"), "") => self.has_left = true,
            _ => bail!("{:?} is not a command; /help lists them", line.trim()),
        }
        Ok(())
    }

    /// Makes `conversation` the current one if it gets an answer.
    fn say(&mut self, mut conversation: Conversation, text: String) -> Result<()> {
        let seed = self.args.sampling.seed.map(|seed| seed.wrapping_add(self.retries));
        let (options, dropped) = (self.options.clone().seed(seed), conversation.dropped_turns());
        conversation.push(Message::user(text));
        let request = conversation.request(&options)?;
        match conversation.dropped_turns() - dropped {
            0 => {}
            1 => note("The context is full: the oldest turn is dropped."),
            count => note(format!("The context is full: the {count} oldest turns are dropped.")),
        }
        INTERRUPTED.store(false, Ordering::Relaxed);
        let mut completion = output::stream(&mut self.scheduler, request, &INTERRUPTED)?;
        conversation.record(&mut completion);
        self.conversation = conversation;
        match completion.finish_reason {
            FinishReason::Length => note(output::LIMIT_REACHED),
            FinishReason::Cancelled => note("Stopped."),
            _ => {}
        }
        // A program that reads the answers is owed a line for each.
        if completion.text.is_empty() {
            writeln!(io::stdout())?;
        }
        Ok(())
    }
}

/// Reads one message, which may have several lines.
fn read_message(editor: &mut DefaultEditor) -> rustyline::Result<String> {
    const FENCE: &str = r#"""""#;
    let mut text = editor.readline("> ")?;
    if let Some(first) = text.strip_prefix(FENCE) {
        text = first.into();
        while !text.ends_with(FENCE) {
            text = format!("{text}\n{}", editor.readline(". ")?);
        }
        return Ok(text[..text.len() - FENCE.len()].trim_matches('\n').into());
    }
    while let Some(start) = text.strip_suffix('\\') {
        text = format!("{start}\n{}", editor.readline(". ")?);
    }
    Ok(text)
}

/// A path as a shell would take it: perhaps quoted, perhaps under `~`.
fn path(text: &str) -> PathBuf {
    let unquoted = ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote));
    let path = PathBuf::from(unquoted.unwrap_or(text));
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}
