//! The OpenAI-compatible server of Redpoll.
