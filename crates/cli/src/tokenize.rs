//! `redpoll tokenize`.

use std::path::PathBuf;

use anyhow::Result;
use redpoll::{LoadOptions, Tokenizer};

use crate::{input, output, progress};

/// Print the token ids of stdin as a JSON array, without BOS
#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Tokenize {
    /// A model whose tokenizer to use
    model: Option<PathBuf>,
    /// The tokenizer to use
    #[arg(long, value_name = "world|bytes|PATH")]
    tokenizer: Option<PathBuf>,
}

impl Tokenize {
    pub fn run(self) -> Result<()> {
        let tokenizer = match self.model {
            Some(model) => {
                Tokenizer::of_model(&model, &LoadOptions::default().on_download(progress::downloads()))?
            }
            None => Tokenizer::open(self.tokenizer.unwrap_or_default())?,
        };
        Ok(output::print_json(&tokenizer.encode(&input::text("-".as_ref())?)?)?)
    }
}
