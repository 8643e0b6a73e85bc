//! The `redpoll` command.

mod batch;
mod bench;
mod cache;
mod chat;
mod convert;
mod embed;
mod info;
mod input;
mod model;
mod output;
mod perplexity;
mod progress;
mod run;
mod sampling;
mod text;
mod tokenize;

use std::{io, process::ExitCode};

use clap::Parser;

/// Runs RWKV and Llama language models.
#[derive(Parser)]
#[command(name = "redpoll", version)]
enum Command {
    Run(Box<run::Run>),
    Chat(Box<chat::Chat>),
    Embed(embed::Embed),
    Tokenize(tokenize::Tokenize),
    Info(info::Info),
    Convert(convert::Convert),
    Perplexity(perplexity::Perplexity),
    Bench(bench::Bench),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(run) => run.run(),
        Command::Chat(chat) => chat.run(),
        Command::Embed(embed) => embed.run(),
        Command::Tokenize(tokenize) => tokenize.run(),
        Command::Info(info) => info.run(),
        Command::Convert(convert) => convert.run(),
        Command::Perplexity(perplexity) => perplexity.run(),
        Command::Bench(bench) => bench.run(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            output::note(format!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
