//! The server, for a Ray Serve replica to forward to.

use pyo3::prelude::*;
use redpoll_server::{Error, Models, Options};

use crate::{
    error::{OrRaise, invalid, other},
    model::Model,
};

/// Listens on a free port of the loopback interface, until it is dropped.
#[pyclass(frozen, module = "redpoll._native")]
pub struct Server(redpoll_server::Server);

#[pymethods]
impl Server {
    #[new]
    #[pyo3(signature = (model, *, model_name, api_key, allowed_hosts, allowed_origins, max_body_bytes))]
    fn new(
        py: Python<'_>,
        model: &Model,
        model_name: String,
        api_key: Option<String>,
        allowed_hosts: Vec<String>,
        allowed_origins: Vec<String>,
        max_body_bytes: usize,
    ) -> PyResult<Self> {
        let mut options = Options::default();
        options.address.set_port(0);
        options.api_key = api_key;
        options.allowed_hosts = allowed_hosts;
        options.allowed_origins = allowed_origins;
        options.max_body_bytes = max_body_bytes;
        options.max_batch = model.max_batch;
        let engine = model.options.clone();
        let models = Models::One { name: model_name, model: model.model.clone(), states: Vec::new() };
        let start = || {
            let server = redpoll_server::Server::start(engine, options)?;
            server.open(models)?;
            Ok(server)
        };
        match py.detach(start) {
            Ok(server) => Ok(Self(server)),
            Err(Error::Options(message)) => Err(invalid(message)),
            Err(Error::Model(error)) => Err(error).or_raise(),
            Err(error) => Err(other(error)),
        }
    }

    fn port(&self) -> u16 {
        self.0.address().port()
    }
}
