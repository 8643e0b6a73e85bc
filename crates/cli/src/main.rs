//! The `redpoll` command.

mod bench;
mod model;

use std::{io, process::ExitCode};

use clap::Parser;

/// Runs RWKV and Llama language models.
#[derive(Parser)]
#[command(name = "redpoll", version)]
enum Command {
    Bench(bench::Bench),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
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
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
