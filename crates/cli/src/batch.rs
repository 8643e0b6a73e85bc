//! `redpoll run --batch`: a line of JSON out for each line in, in the same order.

use std::collections::{HashMap, VecDeque};

use anyhow::{Context, Result, anyhow, bail};
use redpoll::{Event, GenerateOptions, Message, Model, Prompt, Request, Role, Scheduler, internal};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{input, output, progress, sampling::SamplingArgs, text::PromptArgs};

/// What the command line says for every line.
pub struct Batch<'a> {
    pub model: &'a Model,
    pub text: &'a PromptArgs,
    pub sampling: &'a SamplingArgs,
    pub base: GenerateOptions,
}

/// A line whose result has not been printed.
struct Pending {
    line: usize,
    id: Option<Value>,
    result: Option<Result<Value>>,
}

impl Batch<'_> {
    /// Runs `parallel` lines at a time. Fails at the end if any line did.
    pub fn run(&self, file: &[u8], mut scheduler: Scheduler, parallel: usize) -> Result<()> {
        if file.trim_ascii_start().starts_with(b"[") && serde_json::from_slice::<Vec<Value>>(file).is_ok() {
            bail!("the batch is a JSON array, not JSON Lines; convert it with `jq -c '.[]'`");
        }
        let lines: Vec<_> = input::lines(file).filter(|(_, line)| !line.trim_ascii().is_empty()).collect();
        let bar = progress::bar(lines.len() as u64, "{pos}/{len}");
        let (mut unread, mut pending) = (lines.iter(), VecDeque::new());
        // For each running request, its place among the lines.
        let (mut running, mut printed, mut failed) = (HashMap::new(), 0, 0);
        while printed < lines.len() {
            while running.len() < parallel
                && let Some(&(line, bytes)) = unread.next()
            {
                let mut entry = Pending { line, id: None, result: None };
                match self.request(bytes, &mut entry.id) {
                    Ok(request) => drop(running.insert(scheduler.submit(request), printed + pending.len())),
                    Err(error) => entry.result = Some(Err(error)),
                }
                pending.push_back(entry);
            }
            scheduler.step(|id, event| {
                if let Event::Finished(result) = event
                    && let Some(place) = running.remove(&id)
                {
                    let result = result.map(|completion| internal::json::completion(&completion));
                    pending[place - printed].result = Some(result.map_err(Into::into));
                }
            });
            while let Some(Pending { line, id, result: Some(result) }) =
                pending.pop_front_if(|entry| entry.result.is_some())
            {
                failed += usize::from(result.is_err());
                bar.suspend(|| print(line, id, result))?;
                printed += 1;
            }
            bar.set_position((printed + pending.len() - running.len()) as u64);
        }
        if failed > 0 {
            bail!("{failed} of {} lines failed", lines.len());
        }
        Ok(())
    }

    /// Sets `id` even if the rest of the line is wrong.
    fn request(&self, line: &[u8], id: &mut Option<Value>) -> Result<Request> {
        let value = serde_json::from_str(input::text(line)?).map_err(|error| {
            anyhow!("not a whole JSON value on one line: {}", error.to_string().replace("line 1 ", ""))
        })?;
        let mut fields = match value {
            Value::Object(fields) => fields,
            Value::String(_) => Map::from_iter([("prompt".into(), value)]),
            _ => bail!("expected a string or an object, one on each line"),
        };
        fields.retain(|_, value| !value.is_null());
        *id = fields.shift_remove("id");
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

fn print(line: usize, id: Option<Value>, result: Result<Value>) -> Result<()> {
    let mut fields = Map::from_iter([("line".into(), json!(line))]);
    fields.extend(id.map(|id| ("id".into(), id)));
    match result {
        Ok(mut value) => fields.append(value.as_object_mut().expect("a completion is an object")),
        Err(error) => {
            output::note(format!("line {line}: {error:#}"));
            fields.insert("error".into(), json!(format!("{error:#}")));
        }
    }
    Ok(output::print_json(&fields.into())?)
}
