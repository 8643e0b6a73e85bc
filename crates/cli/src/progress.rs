//! Progress bars, on stderr and only on a terminal.

use std::{
    io::{self, IsTerminal},
    path::Path,
    sync::{LazyLock, Mutex},
    time::{Duration, Instant},
};

use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use redpoll::{DownloadProgress, DownloadStage};

use crate::output::{note, printable};

/// Keeps bars that are shown together from overwriting each other.
static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// A bar that is cleared when it is dropped. `counts` is a template for the figures beside it.
pub fn bar(total: u64, counts: &str) -> ProgressBar {
    styled(total, &format!("{{msg}} {{wide_bar}} {counts} {{eta}}"))
}

fn styled(total: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    SCREEN.add(ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear))
}

/// Shows that a model is being loaded, and for how long, until it is dropped.
pub fn loading(name: &Path) -> ProgressBar {
    let spinner = styled(0, "{spinner} {elapsed} loading {wide_msg}");
    if !spinner.is_hidden() {
        spinner.set_message(printable(&name.to_string_lossy()).into_owned());
        spinner.enable_steady_tick(Duration::from_millis(100));
    }
    spinner
}

/// Counts the lines of a long job: in a bar, or without a terminal, in a note now and then for the job's log.
pub struct Lines {
    pub bar: ProgressBar,
    last_note: Instant,
}

impl Lines {
    const NOTE_INTERVAL: Duration = Duration::from_secs(30);

    pub fn new(done: usize, total: usize) -> Self {
        let bar = bar(total as u64, "{pos}/{len} lines").with_position(done as u64);
        bar.reset_eta();
        Self { bar, last_note: Instant::now() }
    }

    pub fn set(&mut self, done: usize) {
        self.bar.set_position(done as u64);
        if self.bar.is_hidden() && self.last_note.elapsed() >= Self::NOTE_INTERVAL {
            note(format!("{done} of {} lines are done", self.bar.length().unwrap_or(0)));
            self.last_note = Instant::now();
        }
    }
}

/// Shows downloads and quantizing in bars. Without a terminal, each download and calibration gets a line.
pub fn downloads() -> impl Fn(DownloadProgress<'_>) + Send + Sync {
    let current = Mutex::new((String::new(), ProgressBar::hidden()));
    move |DownloadProgress { file, stage, done, total, .. }| {
        let Ok(mut current) = current.lock() else { return };
        let label = match stage {
            DownloadStage::Waiting => format!("waiting for another download of {file}"),
            DownloadStage::Verifying => format!("verifying {file}"),
            DownloadStage::Quantizing => format!("quantizing to {file}"),
            DownloadStage::Writing => format!("writing a text to calibrate {file} on"),
            DownloadStage::Calibrating => format!("calibrating {file}"),
            DownloadStage::Paused => {
                return SCREEN.suspend(|| note(format!("the hub is busy, so {file} waits for {total} s")));
            }
            _ => format!("downloading {file}"),
        };
        let counted = match stage {
            DownloadStage::Writing => Some("tokens"),
            DownloadStage::Calibrating => Some("layers"),
            _ => None,
        };
        // One model after another may be quantized to the same type.
        if current.0 != label || (stage == DownloadStage::Quantizing && current.1.is_finished()) {
            current.1.finish_and_clear();
            let is_quick = matches!(stage, DownloadStage::Verifying | DownloadStage::Quantizing);
            if !io::stderr().is_terminal() && !is_quick {
                let size =
                    counted.map_or(HumanBytes(total).to_string(), |things| format!("{total} {things}"));
                note(format!("{label} ({size})"));
            }
            let counts = counted.map(|things| format!("{{pos}}/{{len}} {things}"));
            let bar = bar(total, counts.as_deref().unwrap_or("{bytes}/{total_bytes} {bytes_per_sec}"))
                .with_position(done);
            *current = (label.clone(), bar.with_message(printable(&label).into_owned()));
        }
        current.1.set_position(done);
        if done >= total {
            current.1.finish_and_clear();
        }
    }
}
