//! Writes a model in another format or type.

use std::{ops::ControlFlow, path::Path};

use redpoll_formats::{Checkpoint, Metadata, Progress, ggmf, gguf};

use crate::{DType, Error, LoadOptions, Result, hub, language::Clues, network::Network, random_model};

/// What [`convert`] wrote.
#[derive(Debug)]
pub struct Converted {
    /// Why a GGUF file has no vocabulary, if it has none.
    pub no_tokenizer: Option<Error>,
}

/// Writes the model `name`, as `options` would load it, to `output`: GGUF if that ends in `.gguf`,
/// and ggmf if in `.bin` or `.ggmf`. A failure, or a break from `progress`, leaves `output` as it was.
///
/// `random:NAME` writes one of the benchmark's models, for another engine to time.
pub fn convert(
    name: &Path,
    output: &Path,
    options: &LoadOptions,
    progress: impl FnMut(Progress) -> ControlFlow<()>,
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
    if !is_gguf && options.quant == Some(DType::BF16) {
        return Err(Error::invalid("ggmf has no type BF16: choose F16 or F32"));
    }
    if let Some(name) = name.to_str().and_then(|name| name.strip_prefix("random:")) {
        let mut checkpoint = random_model::checkpoint(name, options.quant)?;
        options.apply(&mut checkpoint)?;
        if is_gguf {
            gguf::write(&checkpoint, &Metadata::new(), output, progress)?;
        } else {
            ggmf::write(&checkpoint, output, progress)?;
        }
        return Ok(Converted { no_tokenizer: None });
    }
    let input = hub::resolve(name, options)?;
    let mut checkpoint = Checkpoint::open(&input)?;
    if is_input(output, &input, &checkpoint) {
        return Err(Error::invalid(format!("{}: the output is the input", output.display())));
    }
    options.apply(&mut checkpoint)?;
    Network::check(&checkpoint).map_err(|error| error.in_file(&input))?;

    if !is_gguf {
        ggmf::write(&checkpoint, output, progress)?;
        return Ok(Converted { no_tokenizer: None });
    }
    let is_forced = options.tokenizer.is_some();
    let inherited = checkpoint.metadata.get("tokenizer.ggml.tokens").filter(|_| !is_forced);
    let text = if inherited.is_some() {
        Ok(Metadata::new())
    } else {
        let clues = Clues::take(&mut checkpoint, options, Some(hub::fetch_20b));
        clues.find().and_then(|language| language.gguf_metadata())
    };
    let (extra, no_tokenizer) = match text {
        Ok(extra) => (extra, None),
        Err(error) if is_forced => return Err(error),
        Err(error) => (Metadata::new(), Some(error)),
    };
    gguf::write(&checkpoint, &extra, output, progress)?;
    Ok(Converted { no_tokenizer })
}

/// Whether `output` is the file `input`, or the one model file that the folder `input` stands for.
fn is_input(output: &Path, input: &Path, checkpoint: &Checkpoint) -> bool {
    let (Ok(output), Ok(input)) = (output.canonicalize(), input.canonicalize()) else { return false };
    gguf::first_part(&output) == gguf::first_part(&input)
        || (output.parent() == Some(&input)
            && Checkpoint::open(&output).is_ok_and(|old| old.format == checkpoint.format))
}
