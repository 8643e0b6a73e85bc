//! Progress bars, on stderr and only on a terminal.

use std::{
    io::{self, IsTerminal},
    sync::Mutex,
};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use redpoll::{DownloadProgress, DownloadStage};

use crate::output::note;

/// A bar that is cleared when it is dropped. `counts` is a template for the figures beside it.
pub fn bar(total: u64, counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {counts} {{eta}}"));
    ProgressBar::new(total)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}

/// Shows downloads: a bar for each file, or without a terminal, a line.
pub fn downloads() -> impl Fn(DownloadProgress<'_>) + Send + Sync {
    let current = Mutex::new((String::new(), ProgressBar::hidden()));
    move |DownloadProgress { file, stage, done, total, .. }| {
        let Ok(mut current) = current.lock() else { return };
        let label = match stage {
            DownloadStage::Waiting => format!("waiting for another download of {file}"),
            DownloadStage::Verifying => format!("verifying {file}"),
            _ => format!("downloading {file}"),
        };
        if current.0 != label {
            current.1.finish_and_clear();
            if !io::stderr().is_terminal() && stage != DownloadStage::Verifying {
                note(format!("{label} ({})", HumanBytes(total)));
            }
            let bar = bar(total, "{bytes}/{total_bytes} {bytes_per_sec}").with_position(done);
            *current = (label.clone(), bar.with_message(label));
        }
        current.1.set_position(done);
        if done >= total {
            current.1.finish_and_clear();
        }
    }
}
