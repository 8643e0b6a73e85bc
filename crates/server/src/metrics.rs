//! The figures of `/metrics`.

use std::sync::atomic::AtomicBool;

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

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Metrics {
    registry: Registry,
    /// Set while there is no scheduler, after a panic.
    pub is_down: AtomicBool,
    pub responses: Family<[(&'static str, String); 2], Counter>,
    pub finished: Family<[(&'static str, &'static str); 1], Counter>,
    pub waiting: Gauge,
    pub running: Gauge,
    pub embedding: Gauge,
    pub batch_size: Histogram,
    pub time_to_first_token: Histogram,
    pub prompts: Counter,
    pub cache_hits: Counter,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub cache_bytes: Gauge,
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
            is_down: AtomicBool::new(false),
            responses: add(to, "http_responses", "Responses by route and status", Family::default()),
            finished: add(to, "choices_finished", "Choices by why they ended", Family::default()),
            waiting: gauge(to, "choices_waiting", "Choices in the queue"),
            running: gauge(to, "choices_running", "Choices in the batch"),
            embedding: gauge(to, "embeddings_pending", "Embedding requests that run or wait"),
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
            cache_bytes: gauge(to, "cache_bytes", "Memory that the cache takes"),
            registry,
        }
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }
}
