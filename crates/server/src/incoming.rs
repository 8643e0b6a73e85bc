//! A request on its way in: read, parsed, and matched with its model.

mod body;
mod fields;
mod values;

use std::{sync::Arc, time::Instant};

use axum::extract::{FromRequest, Request};
use redpoll::{Reservation, Tokenizer};

use self::body::Body;
pub use self::{
    body::Uploads,
    fields::Fields,
    values::{Content, Count, Off, Schema, TextOr, TokenId},
};
use crate::{
    app::{App, Place, new_id},
    catalog::Served,
    error::{ApiError, Result},
    helpers::Lane,
};

/// The fields of any dialect that can hold a schema.
const SCHEMA_FIELDS: [&str; 7] =
    ["tools", "response_format", "json_schema", "text", "output_config", "output_format", "format"];

/// What the log knows a request by.
#[derive(Clone)]
pub struct Ticket {
    pub id: String,
    pub route: String,
    pub arrived: Instant,
}

impl Ticket {
    pub fn new(route: &str) -> Self {
        Self { id: new_id(), route: route.into(), arrived: Instant::now() }
    }
}

/// A request whose body has been parsed. It has a place in the queue, and its memory is counted.
pub struct Incoming {
    pub app: Arc<App>,
    pub fields: Fields,
    /// About how much is to be tokenized: the body, unless a part of it is read many times.
    pub text_bytes: usize,
    ticket: Ticket,
    place: Place,
    memory: Reservation,
    body_bytes: usize,
}

/// What the translation of a request draws on, and what the request holds.
pub struct Context {
    pub app: Arc<App>,
    pub served: Served,
    pub ticket: Ticket,
    pub place: Place,
    /// Counts the parsed body, until it is resized for the reply.
    pub memory: Reservation,
    pub body_bytes: usize,
}

impl FromRequest<Arc<App>> for Incoming {
    type Rejection = ApiError;

    async fn from_request(mut request: Request, app: &Arc<App>) -> Result<Self> {
        let ticket = request.extensions_mut().remove::<Ticket>().ok_or_else(ApiError::lost)?;
        app.catalog()?;
        let body = Body::read(request.into_body(), app).await?;
        // The time that a client takes to upload is not the server's.
        let ticket = Ticket { arrived: Instant::now(), ..ticket };
        let place = app.take_place()?;
        let body_bytes = body.len();
        let (fields, memory) = match Lane::for_bytes(body_bytes) {
            Lane::Quick => body.parse()?,
            lane => app.helpers.run(lane, move || body.parse()).await?,
        };
        Ok(Self { app: app.clone(), fields, text_bytes: body_bytes, ticket, place, memory, body_bytes })
    }
}

impl Incoming {
    /// Finds the request's model, loading it if need be, and then does `work` on a helper thread.
    pub async fn prepare<T: Send + 'static>(
        self,
        work: impl FnOnce(Fields, Context) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Self { app, mut fields, text_bytes, ticket, place, memory, body_bytes } = self;
        let name = fields.get::<String>("model")?;
        let lane = match Lane::for_bytes(text_bytes) {
            _ if !app.catalog()?.is_ready(name.as_deref()) => Lane::Disk,
            Lane::Quick if SCHEMA_FIELDS.iter().any(|name| fields.peek(name).is_some()) => Lane::Schema,
            lane => lane,
        };
        let shared = app.clone();
        let work = move || {
            let served = app.catalog()?.serve(name.as_deref())?;
            work(fields, Context { app, served, ticket, place, memory, body_bytes })
        };
        shared.helpers.run(lane, work).await
    }
}

impl Context {
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.served.model.tokenizer().map_err(|error| {
            ApiError::invalid("model", "has no tokenizer that can be read; the log says why")
                .with_cause(error)
        })
    }
}
