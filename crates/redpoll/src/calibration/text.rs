//! The text that a model is calibrated on, as windows of tokens that each start from a new state.

use std::collections::HashMap;

use crate::{
    DownloadStage, Error, Event, GenerateOptions, LoadOptions, Message, Model, Request, Result, Scheduler,
    encoder::Text, options::CalibrationText, runner::STEP_ROWS,
};

/// Tokens in a window, unless the context is shorter.
const WINDOW: usize = STEP_ROWS;
const FEWEST_TOKENS: usize = 256;
const MOST_TOKENS: usize = 32_768;
const MOST_BYTES: usize = 16 << 20;
/// Windows that are written at once. More would be quicker, but attention's memory grows with them.
const BATCH: usize = 32;

/// The openings that the model continues, with an empty line between them.
const SEEDS: &str = include_str!("seeds.txt");
/// Marks a seed that is a user's message.
const CHAT: &str = "user: ";

pub(super) fn windows(model: &Model, options: &LoadOptions) -> Result<Vec<Vec<u32>>> {
    model.tokenizer().map_err(|error| Error::invalid(format!("calibration needs a tokenizer: {error}")))?;
    let len = model.info().context.map_or(WINDOW, |context| context.clamp(2, WINDOW));
    match &options.calibration {
        Some(CalibrationText::Given(text)) => cut(model, text, len),
        // An encoder cannot write, so it reads the seeds themselves.
        _ if model.encoder().is_some() => cut(model, &seeds().collect::<Vec<_>>().join("\n"), len),
        _ => write(model, len, options),
    }
}

fn seeds() -> impl Iterator<Item = String> {
    let lines: Vec<&str> = SEEDS.lines().collect();
    lines.split(|line| line.is_empty()).map(|lines| lines.join("\n")).collect::<Vec<_>>().into_iter()
}

/// Windows from all parts of `text`.
fn cut(model: &Model, text: &str, len: usize) -> Result<Vec<Vec<u32>>> {
    if text.len() > MOST_BYTES {
        let mebibytes = MOST_BYTES >> 20;
        return Err(Error::invalid(format!("the calibration text is over the limit of {mebibytes} MiB")));
    }
    let tokenizer = model.tokenizer()?;
    // BOS, if the model expects it.
    let mut start = tokenizer.encode_raw("", model.encoder().is_none())?;
    start.truncate(1);
    let tokens = tokenizer.encode(text)?;
    if tokens.len() < FEWEST_TOKENS {
        let count = tokens.len();
        return Err(Error::invalid(format!(
            "the calibration text has {count} tokens, and needs at least {FEWEST_TOKENS}"
        )));
    }
    let pieces: Vec<_> = tokens.chunks(len - start.len()).collect();
    let count = pieces.len().min(MOST_TOKENS / len);
    let window = |index: usize| {
        let piece = pieces[index * pieces.len() / count];
        let what = "the calibration text";
        let text = match model.encoder() {
            Some(_) => Text::encode(model, what, &tokenizer.decode(piece), None, true)?,
            None => Text::from_tokens(model, what, [&start[..], piece].concat(), true)?,
        };
        Ok(text.tokens)
    };
    (0..count).map(window).collect()
}

/// Has the model fill a window from each seed.
fn write(model: &Model, len: usize, options: &LoadOptions) -> Result<Vec<Vec<u32>>> {
    let mut scheduler = Scheduler::new(model, model.0.threads).max_batch(BATCH);
    let mut windows = Vec::new();
    let mut window_of = HashMap::new();
    // Some templates write the date.
    let on_one_day = GenerateOptions::default().template_variables(r#"{"fixed_unix_time": 1750000000}"#);
    for (index, seed) in seeds().enumerate() {
        // Where there is no template, or no room for it, a message is plain text too.
        let message = seed.strip_prefix(CHAT);
        let mut tokens =
            match message.and_then(|text| Request::new(model, Message::user(text), &on_one_day).ok()) {
                Some(request) => request.prompt_tokens().to_vec(),
                None => model.tokenizer()?.encode_raw(message.unwrap_or(&seed), true)?,
            };
        tokens.truncate(len / 2);
        let sampling = GenerateOptions::default()
            .max_tokens(len - tokens.len())
            .seed(index as u64)
            .temperature(1.0)
            .top_k(0)
            .top_p(0.95)
            .min_p(0.0)
            .ignore_eos(true);
        window_of.insert(scheduler.submit(Request::new(model, tokens.clone(), &sampling)?), windows.len());
        windows.push(tokens);
    }
    let total = (windows.len() * len) as u64;
    while !scheduler.is_idle() {
        options.report(DownloadStage::Writing, windows.iter().map(Vec::len).sum::<usize>() as u64, total);
        let mut result = Ok(());
        scheduler.step(|id, event| match event {
            Event::Token(token) => windows[window_of[&id]].push(token.id),
            Event::Finished(Err(error)) => result = Err(error),
            _ => {}
        });
        result.map_err(|error| {
            Error::new(error.kind(), format!("the model cannot write a text to calibrate on: {error}"))
        })?;
    }
    options.report(DownloadStage::Writing, total, total);
    Ok(windows)
}
