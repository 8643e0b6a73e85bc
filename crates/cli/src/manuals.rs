//! `redpoll man` and `redpoll completions`, which packages are made with.

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::Command;

/// Write a man page for each command
#[derive(clap::Args)]
pub struct Man {
    /// The folder to write them in
    folder: PathBuf,
}

impl Man {
    pub fn run(self) -> Result<()> {
        fs::create_dir_all(&self.folder)
            .and_then(|()| clap_mangen::generate_to(Command::command(), &self.folder))
            .with_context(|| format!("cannot write in {}", self.folder.display()))
    }
}

/// Print the script that completes these commands in a shell
#[derive(clap::Args)]
pub struct Completions {
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Result<()> {
        // The library panics if it cannot write.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Command::command(), "redpoll", &mut script);
        Ok(io::stdout().write_all(&script)?)
    }
}
