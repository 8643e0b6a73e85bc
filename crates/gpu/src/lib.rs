//! The GPU back end of Redpoll. Internal: depend on `redpoll`.
