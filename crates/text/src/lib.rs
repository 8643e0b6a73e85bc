//! Everything between a user's text and a model's token ids.
//!
//! A conversation goes in through a [`ChatTemplate`] and a [`Tokenizer`]. Generated ids come back
//! through [`Tokenizer::token_bytes`], a [`TextStream`] and a [`ReasoningSplitter`]:
//!
//! ```
//! use redpoll_text::{ChatTemplate, Message, RoleNames, TextStream, Thinking, Tokenizer};
//!
//! let tokenizer = Tokenizer::world();
//! let template = ChatTemplate::rwkv(RoleNames::default());
//! let prompt = template.prompt(&tokenizer, &[Message::user("Hi")], Thinking::Off)?;
//! assert_eq!(prompt.text, "User: Hi\n\nAssistant: <think></think");
//!
//! let mut stream = TextStream::new(template.stop_strings());
//! let mut splitter = prompt.splitter;
//! let mut answer = String::new();
//! # let generated = tokenizer.encode(">Hello!\n\nUser: Bye")?;
//! for id in generated {
//!     answer += splitter.push(stream.push(tokenizer.token_bytes(id))).answer;
//! }
//! answer += splitter.push(stream.finish()).answer;
//! answer += splitter.finish().answer;
//! assert_eq!(answer, "Hello!");
//! # Ok::<(), redpoll_text::Error>(())
//! ```

#![forbid(unsafe_code)]

mod chat;
mod error;
mod settings;
mod stream;
mod tokenizer;

pub use chat::{
    CallPiece, CallReader, CallSyntax, ChatTemplate, Frame, Mark, Message, Pairs, Piece, Prompt,
    ReasoningSplitter, Role, RoleNames, Signature, Split, TextMarks, Thinking, Tool, ToolCall, ValueKind,
    ValueReader,
};
pub use error::{Error, Result};
pub use settings::{RecommendedSampling, TextSettings};
pub use stream::TextStream;
pub use tokenizer::*;
