//! Counts and timings, over all the choices of a response.

use std::time::{Duration, Instant};

use redpoll::Completion;
use serde::Serialize;

pub struct Usage {
    pub prompt_tokens: usize,
    /// Known once the choices have ended.
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// Those of a single choice's tokens that were reasoning.
    pub reasoning_tokens: usize,
    pub prompt_time: Duration,
    pub arrived: Instant,
    /// Choices for each prompt. They share one reading of it, which counts once.
    n: usize,
    prompt_lens: Vec<usize>,
    /// Choices that have ended after at least one token.
    started: usize,
    guesses_made: usize,
    guesses_kept: usize,
    /// When the first and the last token were generated.
    span: Option<(Instant, Instant)>,
}

/// By the names that llama.cpp's clients know.
#[derive(Serialize)]
pub struct Timings {
    cache_n: usize,
    prompt_n: usize,
    prompt_ms: f64,
    prompt_per_second: Option<f64>,
    predicted_n: usize,
    predicted_ms: f64,
    predicted_per_second: Option<f64>,
    draft_n: usize,
    draft_n_accepted: usize,
    first_token_ms: Option<f64>,
}

impl Usage {
    pub fn new(n: usize, prompt_lens: Vec<usize>, arrived: Instant) -> Self {
        Self {
            prompt_tokens: prompt_lens.iter().sum(),
            cached_tokens: 0,
            completion_tokens: 0,
            reasoning_tokens: 0,
            prompt_time: Duration::ZERO,
            arrived,
            n,
            prompt_lens,
            started: 0,
            guesses_made: 0,
            guesses_kept: 0,
            span: None,
        }
    }

    /// Whether a choice is the first of its prompt, and so answers for that prompt's tokens.
    pub fn counts_prompt(&self, choice: usize) -> bool {
        choice.is_multiple_of(self.n)
    }

    pub fn prompt_len(&self, choice: usize) -> usize {
        self.prompt_lens[choice / self.n]
    }

    /// Adds a choice that has ended.
    pub fn add(&mut self, choice: usize, completion: &Completion, first_token: Option<Instant>) {
        if let Some(first) = first_token {
            // The engine's own time, since a slow client sees the last token late.
            let last = first + completion.generation_time;
            let (earliest, latest) = self.span.unwrap_or((first, last));
            self.span = Some((first.min(earliest), last.max(latest)));
            self.started += 1;
        }
        self.guesses_made += completion.guesses_made;
        self.guesses_kept += completion.guesses_kept;
        if self.counts_prompt(choice) {
            self.cached_tokens += completion.cached_tokens;
            self.prompt_time = self.prompt_time.max(completion.prompt_time);
        }
    }

    pub fn total_tokens(&self) -> usize {
        self.prompt_tokens + self.completion_tokens
    }

    /// The prompts' tokens that were not in the cache.
    pub fn read_tokens(&self) -> usize {
        self.prompt_tokens - self.cached_tokens
    }

    pub fn generation_time(&self) -> Duration {
        self.span.map_or(Duration::ZERO, |(first, last)| last - first)
    }

    pub fn timings(&self) -> Timings {
        let ms = |time: Duration| time.as_micros() as f64 / 1e3;
        let rate = |count: usize, time: Duration| (count > 0).then(|| count as f64 / time.as_secs_f64());
        Timings {
            cache_n: self.cached_tokens,
            prompt_n: self.read_tokens(),
            prompt_ms: ms(self.prompt_time),
            prompt_per_second: rate(self.read_tokens(), self.prompt_time),
            predicted_n: self.completion_tokens,
            predicted_ms: ms(self.generation_time()),
            // A choice's first token comes with its prompt.
            predicted_per_second: rate(self.completion_tokens - self.started, self.generation_time()),
            draft_n: self.guesses_made,
            draft_n_accepted: self.guesses_kept,
            first_token_ms: self.span.map(|(first, _)| ms(first - self.arrived)),
        }
    }
}
