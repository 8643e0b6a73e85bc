//! `redpoll convert`.

use std::{
    fs,
    ops::ControlFlow,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result};
use indicatif::HumanBytes;

use crate::{
    input::{self, Input},
    model::ModelArgs,
    os,
    output::note,
    progress,
    text::TokenizerArg,
};

/// Write a model for llama.cpp or rwkv.cpp, quantized if you like
#[derive(clap::Args)]
#[command(mut_args(|flag| match flag.get_id().as_str() {
    "gpu" | "gpu_layers" | "context" | "memory" => flag.hide(true),
    _ => crate::model::hide_speculation(flag),
}))]
pub struct Convert {
    #[command(flatten)]
    model: ModelArgs,
    /// The file to write: NAME.gguf for llama.cpp and Redpoll, or NAME.bin for rwkv.cpp
    output: PathBuf,
    /// Round to suit the text in this file, or else a text that the model writes; R4 and R5 always do
    #[arg(long, value_name = "TEXTFILE", requires = "quant")]
    calibrate: Option<Option<PathBuf>>,
    #[command(flatten)]
    tokenizer: TokenizerArg,
}

impl Convert {
    pub fn run(self) -> Result<()> {
        let (mut bar, interrupted) = (None, Arc::new(AtomicBool::new(false)));
        let options = self.tokenizer.apply(self.model.options());
        let options = match &self.calibrate {
            None => options,
            Some(None) => options.calibrate(),
            Some(Some(path)) => {
                options.calibrate_on(&Input::read(path)?.text_with_lf().with_context(|| input::name(path))?)
            }
        };
        let converted = redpoll::convert(&self.model.model, &self.output, &options, |progress| {
            // Only from here on is there a partial file to remove, so until now a signal just ends us.
            let bar = bar.get_or_insert_with(|| {
                os::catch_requests_to_end(&interrupted);
                progress::bar(progress.total, "{bytes}/{total_bytes}").with_message("writing")
            });
            bar.set_position(progress.written);
            if interrupted.load(Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        drop(bar);
        let converted = converted?;
        converted.warnings.iter().for_each(|warning| note(format!("warning: {warning}")));
        if let Some(cause) = converted.no_tokenizer {
            note(format!("warning: the file has no vocabulary: {cause}"));
        }
        note(format!("wrote {} ({})", self.output.display(), HumanBytes(fs::metadata(&self.output)?.len())));
        Ok(())
    }
}
