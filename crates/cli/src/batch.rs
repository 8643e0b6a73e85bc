//! `redpoll run --batch`: a line of JSON out for each line in, in the same order.

mod results;

use std::{
    collections::{HashMap, VecDeque},
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail};
use redpoll::{Event, GenerateOptions, Message, Model, Prompt, Request, Role, Scheduler, internal};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use self::results::{Key, ResultsFile};
use crate::{input::Input, output, progress, sampling::SamplingArgs, text::PromptArgs};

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
    pub model: &'a Model,
    pub text: &'a PromptArgs,
    pub sampling: &'a SamplingArgs,
    pub base: GenerateOptions,
}

impl Batch<'_> {
    /// Runs `parallel` lines at a time, after those that `file` already has. Fails at the end if any line did.
    pub fn run(
        &self,
        lines: &[Line],
        mut file: Option<ResultsFile>,
        mut scheduler: Scheduler,
        parallel: usize,
    ) -> Result<()> {
        let mut written = file.as_ref().map(|file| file.kept).unwrap_or_default();
        if written.rows > 0 {
            output::note(format!("Going on after {} of {} lines.", written.rows, lines.len()));
        }
        let mut progress = progress::Lines::new(written.rows, lines.len());
        // A place for each line that has been started and not written.
        let mut pending = VecDeque::new();
        // For each running request, its index in `lines`.
        let mut running = HashMap::new();
        while written.rows < lines.len() {
            // Rows behind a slow one are lost in a kill, so only so many may wait.
            while running.len() < parallel
                && pending.len() < 64 * parallel
                && let Some(line) = lines.get(written.rows + pending.len())
            {
                match self.request(line) {
                    Ok(request) => {
                        running.insert(scheduler.submit(request), written.rows + pending.len());
                        pending.push_back(None);
                    }
                    Err(error) => pending.push_back(Some(Err(error))),
                }
            }
            scheduler.step(|id, event| {
                if let Event::Finished(result) = event
                    && let Some(index) = running.remove(&id)
                {
                    let result = result.map(|completion| internal::json::completion(&completion));
                    pending[index - written.rows] = Some(result.map_err(Into::into));
                }
            });
            while let Some(Some(result)) = pending.pop_front_if(|result| result.is_some()) {
                written.failed += usize::from(result.is_err());
                progress.bar.suspend(|| write_row(&lines[written.rows], result, file.as_mut()))?;
                written.rows += 1;
            }
            progress.set(written.rows + pending.len() - running.len());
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
            (Some(ids), None) => {
                Prompt::Tokens(Vec::deserialize(ids).ok().context("`prompt` must be a string, or token ids")?)
            }
            (None, Some(messages)) => self.conversation(&messages).context("`messages`")?.into(),
            _ => bail!("expected either `prompt` or `messages`"),
        };
        // One at a time, so that an error names its field.
        let settings = fields.iter().map(|(name, value)| {
            SamplingArgs::deserialize(json!({name: whole(value)})).with_context(|| format!("`{name}`"))
        });
        let settings = settings.collect::<Result<Vec<_>>>()?;
        let layers: Vec<_> = [self.sampling].into_iter().chain(&settings).collect();
        let options = SamplingArgs::combine_over(self.base.clone(), &layers, |text| self.text.wrap(text))?;
        Ok(Request::new(self.model, prompt, &options)?)
    }

    fn conversation(&self, messages: &Value) -> Result<Vec<Message>> {
        let messages = internal::json::messages(messages)?;
        Ok(match messages.first() {
            Some(first) if first.role != Role::System => [self.text.opening(), messages].concat(),
            _ => messages,
        })
    }
}

/// Data frames write 20 as 20.0 in any column that has a gap.
fn whole(value: &Value) -> Value {
    // Past 2⁵³ a float has lost digits.
    let is_whole = |number: &f64| number.fract() == 0.0 && number.abs() < 2f64.powi(53);
    value.as_f64().filter(is_whole).map_or_else(|| value.clone(), |number| json!(number as i64))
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
        None => Ok(output::print_json(&row.into())?),
    }
}
