//! `redpoll run --batch`: a line of JSON out for each line in, in the same order.

mod results;

use std::{collections::VecDeque, iter, path::Path, task::Poll};

use anyhow::{Context, Result, anyhow, bail};
use redpoll::{Engine, GenerateOptions, Model, Prompt, Request, Role, Stream, StreamEvent};
use serde_json::{Map, Value, json};

use self::results::{Key, ResultsFile};
use crate::{input::Input, output, progress, text::PromptArgs};

/// A line of the input that is not blank.
pub struct Line<'a> {
    number: usize,
    text: Result<&'a str>,
}

pub fn lines(input: &Input) -> Result<Vec<Line<'_>>> {
    if input.text().is_ok_and(|text| serde_json::from_str::<Vec<Value>>(text).is_ok()) {
        bail!("the batch is a JSON array, not JSON Lines; convert it with `jq -c '.[]'`");
    }
    let lines = input.lines().filter(|(_, text)| !text.as_ref().is_ok_and(|text| text.trim().is_empty()));
    Ok(lines.map(|(number, text)| Line { number, text }).collect())
}

pub fn open_results(path: &Path, resume: bool, lines: &[Line]) -> Result<ResultsFile> {
    ResultsFile::open(path, resume, lines.iter().map(Line::key))
}

impl Line<'_> {
    /// Those that are not null.
    fn fields(&self) -> Result<Map<String, Value>> {
        let text = self.text.as_ref().map_err(|error| anyhow!("{error}"))?;
        let value = serde_json::from_str(text).map_err(|error| {
            anyhow!("not a whole JSON value on one line: {}", error.to_string().replace("line 1 ", ""))
        })?;
        let mut fields = match value {
            Value::Object(fields) => fields,
            Value::String(_) => Map::from_iter([("prompt".into(), value)]),
            _ => bail!("expected a string or an object, one on each line"),
        };
        fields.retain(|_, value| !value.is_null());
        Ok(fields)
    }

    fn key(&self) -> Key {
        Key { line: self.number, id: self.fields().ok().and_then(|mut fields| fields.remove("id")) }
    }
}

/// What the command line says for every line.
pub struct Batch<'a> {
    pub engine: Engine,
    pub model: Model,
    pub text: &'a PromptArgs,
    pub options: GenerateOptions,
    /// The lines that run at once.
    pub parallel: usize,
}

/// A line that has been started, and not written.
enum Pending {
    Running(Stream),
    Done(Result<Value>),
}

impl Batch<'_> {
    /// Runs the lines after those that `file` already has. Fails at the end if any line did.
    pub fn run(&self, lines: &[Line], mut file: Option<ResultsFile>) -> Result<()> {
        let mut written = file.as_ref().map(|file| file.kept).unwrap_or_default();
        if written.rows > 0 {
            output::note(format!("Going on after {} of {} lines.", written.rows, lines.len()));
        }
        let mut progress = progress::Lines::new(written.rows, lines.len());
        let mut pending = VecDeque::new();
        let mut running = 0;
        while written.rows < lines.len() {
            // Rows behind a slow one are lost in a kill, so only so many may wait.
            while running < self.parallel
                && pending.len() < 64 * self.parallel
                && let Some(line) = lines.get(written.rows + pending.len())
            {
                let stream = self.request(line).map(|request| self.engine.submit(request));
                running += usize::from(stream.is_ok());
                pending.push_back(stream.map_or_else(|error| Pending::Done(Err(error)), Pending::Running));
            }
            running -= step(&mut pending);
            while let Some(Pending::Done(result)) =
                pending.pop_front_if(|line| matches!(line, Pending::Done(_)))
            {
                written.failed += usize::from(result.is_err());
                progress.bar.suspend(|| write_row(&lines[written.rows], result, file.as_mut()))?;
                written.rows += 1;
            }
            progress.set(written.rows + pending.len() - running);
        }
        if written.failed > 0 {
            bail!("{} of {} lines failed", written.failed, lines.len());
        }
        Ok(())
    }

    fn request(&self, line: &Line) -> Result<Request> {
        let mut fields = line.fields()?;
        fields.shift_remove("id");
        let prompt = match (fields.shift_remove("prompt"), fields.shift_remove("messages")) {
            (Some(Value::String(text)), None) => self.text.prompt(&text)?,
            (Some(ids), None) => Prompt::Tokens(
                serde_json::from_value(ids).ok().context("`prompt` must be a string, or token ids")?,
            ),
            (None, Some(messages)) => {
                let messages = Prompt::messages_from_json(&messages)?;
                let lacks_system = messages.first().is_some_and(|first| first.role != Role::System);
                if lacks_system { [self.text.opening(), messages].concat() } else { messages }.into()
            }
            _ => bail!("expected either `prompt` or `messages`"),
        };
        Ok(Request::new(&self.model, prompt, &self.text.options_over(self.options.clone(), fields)?)?)
    }
}

/// Advances every running line by a step, and returns how many ended.
fn step(pending: &mut VecDeque<Pending>) -> usize {
    let mut has_stepped = false;
    let mut ended = 0;
    for line in pending {
        let Pending::Running(stream) = line else { continue };
        // Polling one stream runs the step for all.
        let polled = if has_stepped { Poll::Pending } else { stream.poll() };
        has_stepped = true;
        let first = if let Poll::Ready(event) = polled { event } else { None };
        let last = first.into_iter().chain(iter::from_fn(|| stream.try_next())).last();
        if let Some(StreamEvent::Finished(result)) = last {
            *line = Pending::Done(result.map(|completion| json!(completion)).map_err(Into::into));
            ended += 1;
        }
    }
    ended
}

fn write_row(line: &Line, result: Result<Value>, file: Option<&mut ResultsFile>) -> Result<()> {
    let Key { line, id } = line.key();
    let mut row = Map::from_iter([("line".into(), json!(line))]);
    row.extend(id.map(|id| ("id".into(), id)));
    match result {
        Ok(mut value) => row.append(value.as_object_mut().expect("a completion is an object")),
        Err(error) => {
            output::note(format!("line {line}: {error:#}"));
            row.insert("error".into(), json!(format!("{error:#}")));
        }
    }
    match file {
        Some(file) => file.append(&row.into()),
        None => Ok(output::print_json(&row)?),
    }
}
