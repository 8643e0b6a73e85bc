//! `redpoll pull`, `list` and `rm`.

use std::{
    io::{self, IsTerminal, Write},
    time::UNIX_EPOCH,
};

use anyhow::{Result, ensure};
use indicatif::{HumanBytes, HumanDuration};
use redpoll::{
    DType, LoadOptions,
    store::{self, Removal, Stored},
};
use serde_json::json;

use crate::{
    output::{self, note},
    progress,
};

/// Download models, or bring them up to date, and print where each one is
#[derive(clap::Args)]
#[command(after_help = short_names())]
pub struct Pull {
    /// A short name, or OWNER/REPO[:TYPE] on the Hugging Face hub
    #[arg(value_name = "MODEL", required = true)]
    names: Vec<String>,
}

fn short_names() -> String {
    let rows = store::short_names().iter().map(|(short, full)| format!("\n  {short:14}{full}"));
    rows.fold("Short names:".into(), |text, row| text + &row)
}

impl Pull {
    pub fn run(self) -> Result<()> {
        for name in &self.names {
            let path = store::pull(name, &LoadOptions::default().on_download(progress::downloads()))?;
            output::print_line(path.display())?;
        }
        Ok(())
    }
}

/// List the downloaded models, and the copies that --quant has kept
#[derive(clap::Args)]
#[command(alias = "ls")]
pub struct List {
    /// Print a line of JSON for each
    #[arg(long)]
    json: bool,
}

impl List {
    pub fn run(self) -> Result<()> {
        let models = store::list()?;
        if self.json {
            return Ok(models.iter().try_for_each(print_json)?);
        }
        let Some(width) = models.iter().map(|model| label(model).chars().count()).max() else {
            note("There are no models yet. `redpoll pull --help` names some.");
            return Ok(());
        };
        let print = |name: &str, size: &str, age: &str| {
            output::print_line(format!("{name:width$}  {size:>11}  {age}"))
        };
        print("NAME", "SIZE", "MODIFIED")?;
        for model in &models {
            let age = HumanDuration(model.modified.elapsed().unwrap_or_default());
            print(&label(model), &HumanBytes(model.bytes).to_string(), &format!("{age} ago"))?;
        }
        Ok(())
    }
}

fn print_json(model: &Stored) -> io::Result<()> {
    output::print_json(&json!({
        "name": model.name,
        "quant": model.quant.map(|quant| quant.to_string()),
        "bytes": model.bytes,
        "modified": model.modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        "whole": model.is_whole,
        "path": model.path.to_string_lossy(),
    }))
}

/// The arguments that name it to `run` and `rm`.
fn label(model: &Stored) -> String {
    let quant = model.quant.map(|quant| format!(" --quant {quant}")).unwrap_or_default();
    format!("{}{quant}{}", model.name, if model.is_whole { "" } else { " (unfinished)" })
}

/// Remove downloaded models, with the copies that --quant has kept of them
#[derive(clap::Args)]
pub struct Rm {
    /// A name as `list` shows it, a short name, or OWNER/REPO[:TYPE]. A path loses only its quantized copies
    #[arg(value_name = "MODEL", required = true)]
    names: Vec<String>,
    /// Remove only the copy in this type, and keep the model
    #[arg(long, value_name = "TYPE")]
    quant: Option<DType>,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

impl Rm {
    pub fn run(self) -> Result<()> {
        // A mistyped name stops the command before anything is gone.
        self.names.iter().try_for_each(|name| self.plan(name).map(drop))?;
        for (index, name) in self.names.iter().enumerate() {
            // What is freed depends on what went before, which may have been all that this name stands for.
            let removal = match self.plan(name) {
                Err(_) if index > 0 => continue,
                removal => removal?,
            };
            for model in &removal.models {
                note(format!("{}  {}", label(model), HumanBytes(model.bytes)));
            }
            let size = HumanBytes(removal.bytes);
            if self.yes || agrees(&size)? {
                removal.carry_out()?;
                note(format!("freed {size}"));
            } else {
                note(format!("kept {name}"));
            }
        }
        Ok(())
    }

    fn plan(&self, name: &str) -> redpoll::Result<Removal> {
        match self.quant {
            Some(quant) => store::plan_copy_removal(name, quant),
            None => store::plan_removal(name),
        }
    }
}

fn agrees(size: &HumanBytes) -> Result<bool> {
    ensure!(
        io::stdin().is_terminal(),
        "this would free {size}, but there is no terminal to ask on: add --yes"
    );
    write!(io::stderr(), "Remove, and free {size}? [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
