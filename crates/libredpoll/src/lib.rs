//! The text-level C interface of Redpoll.
