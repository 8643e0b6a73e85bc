//! `/v1/rerank`, in the form that Cohere, Jina, vLLM and llama.cpp share.

use axum::response::Response;
use redpoll::Reranker;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    held, json_response, to_json,
    vectors::{blame, check_count},
};
use crate::{
    app::new_id,
    error::{ApiError, Result},
    helpers::Lane,
    incoming::{Context, Count, Incoming},
};

/// The memory that a byte of text takes as tokens and then as JSON, and that a result takes besides.
const TEXT_COST: usize = 16;
const RESULT_COST: usize = 256;

#[derive(Deserialize)]
struct Request {
    query: String,
    documents: Vec<Document>,
    top_n: Option<Count>,
    #[serde(default)]
    return_documents: bool,
    #[serde(default)]
    truncate: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a string, or an object with a `text`")]
enum Document {
    Plain(String),
    Wrapped { text: String },
}

impl AsRef<str> for Document {
    fn as_ref(&self) -> &str {
        let (Self::Plain(text) | Self::Wrapped { text }) = self;
        text
    }
}

#[derive(Serialize)]
struct Ranking {
    id: String,
    model: String,
    results: Vec<Ranked>,
    usage: Value,
}

#[derive(Serialize)]
struct Ranked {
    index: usize,
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Value>,
}

pub async fn rerank(mut incoming: Incoming) -> Result<Response> {
    let request: Request = incoming.fields.take()?;
    let count = request.documents.len();
    check_count("documents", count)?;
    // The query is read again with each document, so a small body can ask for much work.
    let limit = incoming.app.options.max_body_bytes;
    if count * request.query.len() > limit {
        let problem = format!("is read with each of {count} documents, which makes more than {limit} bytes");
        return Err(ApiError::invalid("query", problem));
    }
    incoming.text_bytes += count * request.query.len();
    let bytes = incoming.text_bytes * TEXT_COST + count * RESULT_COST;

    let prepared = incoming.prepare(move |mut fields, mut context| {
        fields.ignore(&["priority", "user"]);
        fields.finish()?;
        context.memory.resize(bytes as u64)?;
        let reranker =
            Reranker::new(&context.served.model, &request.query, &request.documents, request.truncate)
                .map_err(|error| blame("documents", error))?;
        Ok((request, reranker, context))
    });
    let (request, reranker, Context { app, served, ticket, place, memory, body_bytes }) = prepared.await?;
    let tokens = reranker.tokens();
    let scores = app.engine.rerank(reranker).await.map_err(|error| blame("documents", error))?;
    drop(place);

    let ms = ticket.arrived.elapsed().as_millis() as u64;
    tracing::info!(request = ticket.id, route = ticket.route, ms, inputs = count, tokens, "reranked");
    let write = move || {
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        let results = request.results(scores);
        held(
            to_json(&Ranking { id: format!("rerank-{}", new_id()), model: served.name, results, usage }),
            memory,
        )
    };
    Ok(json_response(app.helpers.run(Lane::for_bytes(body_bytes), write).await?))
}

impl Request {
    /// The best first, and equals in their own order. A `top_n` of 0 means all, as in vLLM.
    fn results(&self, scores: Vec<f32>) -> Vec<Ranked> {
        let mut order: Vec<_> = scores.into_iter().enumerate().collect();
        order.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        if let Some(Count(most @ 1..)) = self.top_n {
            order.truncate(most);
        }
        let ranked = |(index, relevance_score): (usize, f32)| Ranked {
            index,
            relevance_score,
            document: self.return_documents.then(|| json!({"text": self.documents[index].as_ref()})),
        };
        order.into_iter().map(ranked).collect()
    }
}
