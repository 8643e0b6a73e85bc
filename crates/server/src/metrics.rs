//! The figures of `/metrics`.

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};
use redpoll::EngineStats;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Metrics {
    registry: Registry,
    pub responses: Family<[(&'static str, String); 2], Counter>,
    pub finished: Family<[(&'static str, &'static str); 1], Counter>,
    waiting: Gauge,
    running: Gauge,
    embedding: Gauge,
    batch_size: Histogram,
    pub time_to_first_token: Histogram,
    pub prompts: Counter,
    pub cache_hits: Counter,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    generated_tokens: Counter,
    guesses_made: Counter,
    guesses_kept: Counter,
    cache_bytes: Gauge,
    memory_bytes: Gauge,
    memory_limit: Gauge,
}

impl Metrics {
    pub fn new() -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("redpoll");
        let to = &mut registry;
        let counter = |to: &mut Registry, name, help| add(to, name, help, Counter::default());
        let gauge = |to: &mut Registry, name, help| add(to, name, help, Gauge::default());
        let doubling = |first, count| Histogram::new(exponential_buckets(first, 2.0, count));
        Self {
            responses: add(to, "http_responses", "Responses by route and status", Family::default()),
            finished: add(to, "choices_finished", "Choices by why they ended", Family::default()),
            waiting: gauge(to, "choices_waiting", "Choices in the queue"),
            running: gauge(to, "choices_running", "Choices in the batch"),
            embedding: gauge(to, "embeddings_pending", "Requests to embed or rerank that run or wait"),
            batch_size: add(to, "batch_size", "Choices that each step served", doubling(1.0, 11)),
            time_to_first_token: add(
                to,
                "time_to_first_token_seconds",
                "From a request's arrival to a choice's first token",
                doubling(0.005, 16),
            ),
            prompts: counter(to, "prompts", "Prompts of the requests that have ended"),
            cache_hits: counter(to, "cache_hits", "Prompts whose start was in the cache"),
            prompt_tokens: counter(to, "prompt_tokens", "Tokens of those prompts"),
            cached_tokens: counter(to, "cached_tokens", "Prompt tokens that came from the cache"),
            generated_tokens: counter(to, "generated_tokens", "Tokens generated"),
            guesses_made: counter(to, "guesses_made", "Tokens that speculation guessed"),
            guesses_kept: counter(to, "guesses_kept", "Guessed tokens that were right"),
            cache_bytes: gauge(to, "cache_bytes", "Memory that the cache takes"),
            memory_bytes: gauge(to, "memory_bytes", "Memory that counts against the budget"),
            memory_limit: gauge(to, "memory_limit_bytes", "The memory budget"),
            registry,
        }
    }

    pub fn count_step(&self, stats: &EngineStats) {
        if stats.batch > 0 {
            self.batch_size.observe(stats.batch as f64);
        }
        let raise = |counter: &Counter, total: u64| counter.inc_by(total.saturating_sub(counter.get()));
        raise(&self.generated_tokens, stats.generated_tokens);
        raise(&self.guesses_made, stats.guesses_made);
        raise(&self.guesses_kept, stats.guesses_kept);
    }

    pub fn text(&self, stats: &EngineStats) -> String {
        self.running.set(stats.running as i64);
        self.waiting.set(stats.waiting as i64);
        self.embedding.set(stats.tasks as i64);
        self.cache_bytes.set(stats.cache_bytes as i64);
        self.memory_bytes.set(stats.memory_bytes as i64);
        self.memory_limit.set(stats.memory_limit as i64);
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }
}
