//! Counts and timings, over all the choices of a response.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::worker::Delta;

#[derive(Default)]
pub struct Usage {
    /// Choices for each prompt. They share one reading of it, which counts once.
    n: usize,
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
    /// Choices that have had a token.
    started: usize,
    prompt_time: Duration,
    /// When the first and the last token were generated.
    span: Option<(Instant, Instant)>,
}

impl Usage {
    pub fn new(n: usize, prompt_tokens: usize) -> Self {
        Self { n, prompt_tokens, ..Self::default() }
    }

    pub fn add(&mut self, delta: &Delta) {
        self.completion_tokens += delta.token_count;
        if let Some((first, last)) = delta.span {
            self.started += usize::from(!delta.follows);
            self.span =
                Some(self.span.map_or((first, last), |known| (first.min(known.0), last.max(known.1))));
        }
        if let Some(completion) = delta.completion().filter(|_| delta.index.is_multiple_of(self.n)) {
            self.cached_tokens += completion.cached_tokens;
            self.prompt_time = self.prompt_time.max(completion.prompt_time);
        }
    }

    /// What is known before the end.
    pub fn so_far(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        })
    }

    /// Adds `usage` to a response, and `timings` by the names that llama.cpp's clients know.
    pub fn write(&self, response: &mut Value, arrived: Instant) {
        response["usage"] = self.so_far();
        response["usage"]["prompt_tokens_details"] = json!({"cached_tokens": self.cached_tokens});

        let ms = |time: Duration| time.as_micros() as f64 / 1e3;
        let rate = |count: usize, time: Duration| (count > 0).then(|| count as f64 / time.as_secs_f64());
        let read = self.prompt_tokens - self.cached_tokens;
        let generating = self.span.map_or(Duration::ZERO, |(first, last)| last - first);
        response["timings"] = json!({
            "cache_n": self.cached_tokens,
            "prompt_n": read,
            "prompt_ms": ms(self.prompt_time),
            "prompt_per_second": rate(read, self.prompt_time),
            "predicted_n": self.completion_tokens,
            "predicted_ms": ms(generating),
            // A choice's first token comes with its prompt.
            "predicted_per_second": rate(self.completion_tokens - self.started, generating),
            "first_token_ms": self.span.map(|(first, _)| ms(first - arrived)),
        });
    }
}
