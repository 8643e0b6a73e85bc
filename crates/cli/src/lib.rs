//! The `redpoll` command, as a function: the binary calls it, and so does the Python package's script.

mod batch;
mod bench;
mod cache;
mod chat;
mod convert;
mod embed;
mod info;
mod input;
#[cfg(feature = "manuals")]
mod manuals;
mod model;
mod os;
mod output;
mod perplexity;
mod progress;
mod run;
mod sampling;
mod serve;
mod store;
mod text;
mod tokenize;

use std::{
    ffi::OsString,
    io::{self, Write},
};

use clap::Parser;

pub use crate::progress::downloads as show_downloads;

/// Runs RWKV, Llama and related language models.
#[derive(Parser)]
#[command(name = "redpoll", bin_name = "redpoll", version)]
enum Command {
    Run(Box<run::Run>),
    Chat(Box<chat::Chat>),
    Serve(Box<serve::Serve>),
    Embed(embed::Embed),
    Rerank(embed::Rerank),
    Pull(store::Pull),
    List(store::List),
    Rm(store::Rm),
    Tokenize(tokenize::Tokenize),
    Info(info::Info),
    Convert(convert::Convert),
    Perplexity(perplexity::Perplexity),
    Bench(bench::Bench),
    #[cfg(feature = "manuals")]
    Completions(manuals::Completions),
    #[cfg(feature = "manuals")]
    #[command(hide = true)]
    Man(manuals::Man),
}

/// Runs the command line `args`, whose first is the program's name, and returns the exit status.
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    let status = match Command::try_parse_from(args) {
        Ok(command) => execute(command),
        // It quotes the arguments, which may hold anything, so it goes without clap's own escape sequences too.
        Err(mistake) if mistake.use_stderr() => {
            mistake.to_string().lines().for_each(output::note);
            2
        }
        Err(help) => {
            let _ = help.print();
            0
        }
    };
    // Only a Rust program flushes this as it exits.
    let _ = io::stdout().flush();
    status
}

fn execute(command: Command) -> u8 {
    os::survive_file_size_limit();
    let result = match command {
        Command::Run(run) => run.run(),
        Command::Chat(chat) => chat.run(),
        Command::Serve(serve) => serve.run(),
        Command::Embed(embed) => embed.run(),
        Command::Rerank(rerank) => rerank.run(),
        Command::Pull(pull) => pull.run(),
        Command::List(list) => list.run(),
        Command::Rm(rm) => rm.run(),
        Command::Tokenize(tokenize) => tokenize.run(),
        Command::Info(info) => info.run(),
        Command::Convert(convert) => convert.run(),
        Command::Perplexity(perplexity) => perplexity.run(),
        Command::Bench(bench) => bench.run(),
        #[cfg(feature = "manuals")]
        Command::Completions(completions) => completions.run(),
        #[cfg(feature = "manuals")]
        Command::Man(man) => man.run(),
    };
    match result {
        Ok(()) => 0,
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            0
        }
        Err(error) => {
            output::note(format!("error: {error:#}"));
            1
        }
    }
}
