//! The native module of the `redpoll` Python package.
