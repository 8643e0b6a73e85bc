//! `redpoll chat`.

mod editor;

use std::{
    env,
    io::{self, BufRead, IsTerminal, Write},
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Context, Result, bail, ensure};
use redpoll::{Conversation, Engine, FinishReason, GenerateOptions, Message, Model, Role};
use rustyline::error::ReadlineError;
use serde_json::{Map, Value};

use self::editor::Editor;
use crate::{
    cache::CacheArgs,
    input::Input,
    model::{Loaded, ModelArgs},
    output::{self, note},
    sampling::{SamplingArgs, json_or_text},
    text::PromptArgs,
};

const HELP: &str = r#"/set NAME VALUE  change an option, such as temperature; without VALUE, undo that
/set             show the changes
/system TEXT     replace the system message; without TEXT, show it
/reset           forget every turn
/retry           answer the last turn again
/undo            forget the last turn and its answer
/save FILE       save the conversation
/load FILE       go on from a saved conversation
/help            show this
/bye             leave; so do /exit and Ctrl-D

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
    engine: Engine,
    conversation: Conversation,
    /// What `/set` has put over the command line's options.
    changes: Map<String, Value>,
    /// Added to the seed, or a retry would only repeat the answer.
    retries: u64,
    has_left: bool,
}

impl Chat {
    pub fn run(mut self) -> Result<()> {
        let options = self.model.engine_options(&self.text.language)?.cache(self.cache.options());
        let Loaded { engine, model } = self.text.load(&self.model, &options)?;
        let mut session = Session {
            args: &self,
            engine,
            conversation: if self.text.raw {
                Conversation::raw(&model, "")
            } else {
                Conversation::new(&model, self.text.opening())
            },
            model,
            changes: Map::new(),
            retries: 0,
            has_left: false,
        };
        // A bad option should not wait for the first message.
        session.check(&session.changes)?;
        if io::stdin().is_terminal() { session.converse() } else { session.answer_lines() }
    }
}

impl Session<'_> {
    fn converse(&mut self) -> Result<()> {
        let mut editor = Editor::new()?;
        ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed))?;
        note("Type /help for commands, and Ctrl-D to leave.");
        while !self.has_left {
            match editor.read_message() {
                Ok(text) => {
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
        let mut number = 0;
        let mut stdin = io::stdin().lock();
        let mut bytes = Vec::new();
        while !self.has_left && stdin.read_until(b'\n', &mut bytes).context("cannot read stdin")? > 0 {
            let input = Input::decode(&bytes);
            bytes.clear();
            ensure!(input.encoding == encoding_rs::UTF_8, "the input is UTF-16; save it as UTF-8");
            for (_, line) in input.lines() {
                number += 1;
                if !self.has_left && !self.take(line, &format!("line {number}"))? {
                    failed += 1;
                }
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
            (Some("set"), "") if self.changes.is_empty() => note("No option has been changed."),
            (Some("set"), "") => {
                self.changes.iter().for_each(|(name, value)| note(format!("{name} {value}")))
            }
            (Some("set"), change) => self.set(change)?,
            (Some("system"), "") => match self.conversation.messages().first() {
                Some(first) if first.role == Role::System => first.content.lines().for_each(note),
                _ => note("There is no system message."),
            },
            (Some("system"), text) => self.replace_system_message(text)?,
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
            (Some("bye" | "exit" | "quit"), "") => self.has_left = true,
            _ => bail!("{:?} is not a command; /help lists them", line.trim()),
        }
        Ok(())
    }

    /// Takes `NAME VALUE`, where VALUE is JSON or else plain text. A change that cannot work is not made.
    fn set(&mut self, change: &str) -> Result<()> {
        // Ollama's users write this word first.
        let change = change.strip_prefix("parameter ").unwrap_or(change).trim_start();
        let (name, text) = change.split_once([' ', '=']).unwrap_or((change, ""));
        let name = name.trim_start_matches('-').replace('-', "_");
        let value = match text.trim() {
            "" => Value::Null,
            "on" => true.into(),
            "off" => false.into(),
            text => json_or_text(text),
        };
        let mut changes = self.changes.clone();
        changes.insert(name, value);
        self.check(&changes)?;
        changes.retain(|_, value| !value.is_null());
        self.changes = changes;
        Ok(())
    }

    fn options(&self, changes: &Map<String, Value>) -> Result<GenerateOptions> {
        let mut fields = self.args.sampling.0.clone();
        fields.extend(changes.clone());
        let seed = fields.get("seed").and_then(Value::as_u64);
        let options = self.args.text.options_over(GenerateOptions::default(), fields)?;
        Ok(options.seed(seed.map(|seed| seed.wrapping_add(self.retries))))
    }

    fn check(&self, changes: &Map<String, Value>) -> Result<()> {
        self.args.text.check(&self.model, &self.options(changes)?)
    }

    /// Keeps the turns. `""` removes the message.
    fn replace_system_message(&mut self, text: &str) -> Result<()> {
        ensure!(!self.conversation.is_raw(), "raw text has no system message");
        let text = unquoted(text);
        let mut replaced = Conversation::new(&self.model, (!text.is_empty()).then(|| Message::system(text)));
        for turn in self.conversation.messages().iter().skip_while(|message| message.role == Role::System) {
            replaced.push(turn.clone());
        }
        self.conversation = replaced;
        Ok(())
    }

    /// Makes `conversation` the current one if it gets an answer.
    fn say(&mut self, mut conversation: Conversation, text: String) -> Result<()> {
        let options = self.options(&self.changes)?;
        let dropped = conversation.dropped_turns();
        conversation.push(Message::user(text));
        let request = conversation.request(&options)?;
        match conversation.dropped_turns() - dropped {
            0 => {}
            1 => note("The context is full: the oldest turn is dropped."),
            count => note(format!("The context is full: the {count} oldest turns are dropped.")),
        }
        INTERRUPTED.store(false, Ordering::Relaxed);
        let mut completion = output::show(self.engine.submit(request), &INTERRUPTED)?;
        conversation.record(&mut completion);
        self.conversation = conversation;
        match completion.finish_reason {
            FinishReason::Length => note(output::LIMIT_REACHED),
            FinishReason::Cancelled => note("Stopped."),
            _ => {}
        }
        // A program that reads the answers is owed a line for each.
        if completion.text.is_empty() && completion.tool_calls.is_empty() {
            writeln!(io::stdout())?;
        }
        Ok(())
    }
}

fn unquoted(text: &str) -> &str {
    ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
}

/// A path as a shell would take it: perhaps quoted, perhaps under `~`.
fn path(text: &str) -> PathBuf {
    let path = PathBuf::from(unquoted(text));
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}
