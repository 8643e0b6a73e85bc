//! Writes a model in another format or type.

use std::{ops::ControlFlow, path::Path};

use redpoll_formats::{Checkpoint, ErrorKind, Metadata, Progress, check_writable, ggmf, gguf};

use crate::{
    DType, Error, LoadOptions, Result, hub, language::Clues, loading::prepare, network::Network, random_model,
};

/// What [`convert`] wrote.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Converted {
    /// Why a GGUF file has no vocabulary, if it has none.
    pub no_tokenizer: Option<Error>,
    /// Which matrices could not be calibrated, and why. They were rounded plainly.
    pub warnings: Vec<String>,
}

/// Writes the model `name`, as `options` would load it, to `output`: GGUF if that ends in `.gguf`,
/// and ggmf if in `.bin` or `.ggmf`. A failure, or a break from `progress`, leaves `output` as it was.
///
/// `random:NAME` writes one of the benchmark's models, for another engine to time.
pub fn convert(
    name: &Path,
    output: &Path,
    options: &LoadOptions,
    mut progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Converted> {
    let extension = output.extension().and_then(|extension| extension.to_str()).map(str::to_ascii_lowercase);
    let is_gguf = match extension.as_deref() {
        Some("gguf") => true,
        Some("bin" | "ggmf") => false,
        _ => {
            let advice = "end it in .gguf for llama.cpp, or .bin for rwkv.cpp";
            return Err(Error::invalid(format!(
                "{}: the name does not tell the format: {advice}",
                output.display()
            )));
        }
    };
    match options.quant.filter(|_| !is_gguf) {
        Some(DType::BF16) => return Err(Error::invalid("ggmf has no type BF16: choose F16 or F32")),
        Some(dtype) if dtype.is_rotated() => {
            return Err(Error::invalid(format!("ggmf has no type {dtype}: end the name in .gguf")));
        }
        _ => {}
    }
    if let Some(name) = name.to_str().and_then(|name| name.strip_prefix("random:")) {
        let mut checkpoint = random_model::checkpoint(name, options.quant)?;
        prepare(&mut checkpoint, options, None)?;
        if is_gguf {
            gguf::write(&checkpoint, &Metadata::new(), output, progress)?;
        } else {
            ggmf::write(&checkpoint, output, progress)?;
        }
        return Ok(Converted::default());
    }
    let input = hub::resolve(name, options)?;
    let mut checkpoint = Checkpoint::open(&input)?;
    if is_input(output, &input, &checkpoint) {
        return Err(Error::invalid(format!("{}: the output is the input", output.display())));
    }
    let calibration = prepare(&mut checkpoint, options, Some(hub::fetch_20b))?;
    Network::check(&checkpoint).map_err(|error| error.in_file(&input))?;

    let mut converted = Converted::default();
    let mut extra = Metadata::new();
    let is_forced = options.tokenizer.is_some();
    if is_gguf && (is_forced || !checkpoint.metadata.contains_key("tokenizer.ggml.tokens")) {
        let clues = Clues::take(&mut checkpoint, options, Some(hub::fetch_20b));
        match clues.find().and_then(|language| language.gguf_metadata()) {
            Ok(text) => extra = text,
            Err(error) if is_forced => return Err(error),
            Err(error) => converted.no_tokenizer = Some(error),
        }
    }
    let write = |progress: &mut dyn FnMut(Progress) -> ControlFlow<()>| match is_gguf {
        true => gguf::write(&checkpoint, &extra, output, progress),
        false => ggmf::write(&checkpoint, output, progress),
    };
    if let Some(calibration) = calibration {
        // Calibrating takes minutes, so a model that the format cannot hold, or a folder that takes no
        // file, should fail first. A writer has checked the model by its first report.
        if let Err(error) = write(&mut |_| ControlFlow::Break(()))
            && error.kind() != ErrorKind::Cancelled
        {
            return Err(error.into());
        }
        check_writable(output)?;
        converted.warnings = calibration.run()?.warnings();
    }
    write(&mut progress)?;
    Ok(converted)
}

/// Whether `output` is the file `input`, or the one model file that the folder `input` stands for.
fn is_input(output: &Path, input: &Path, checkpoint: &Checkpoint) -> bool {
    let (Ok(output), Ok(input)) = (output.canonicalize(), input.canonicalize()) else { return false };
    gguf::first_part(&output) == gguf::first_part(&input)
        || (output.parent() == Some(&input)
            && Checkpoint::open(&output).is_ok_and(|old| old.format == checkpoint.format))
}
