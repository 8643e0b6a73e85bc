//! From a model's name to its weights: finding it, and making the changes that the options ask for.

use std::{path::Path, sync::Arc};

use redpoll_formats::Checkpoint;

use crate::{
    Error, LoadOptions, Model, Result,
    calibration::Calibration,
    hub,
    language::Fetch,
    quantizing::{needs_calibration, quantize_tensors},
    store::quantized,
};

impl Model {
    /// Loads a file, a folder, or `OWNER/REPO[@REVISION][/FILE]` from the Hugging Face hub.
    ///
    /// Downloads go to the standard hub cache, and a cached model needs no network. `HF_ENDPOINT`,
    /// `HF_HOME`, `HF_TOKEN` and `HF_HUB_OFFLINE` apply.
    pub fn load(name: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        Self::read(&hub::resolve(name.as_ref(), options)?, options, Some(hub::fetch_20b))
    }

    /// Loads a model file or folder, and never uses the network. The format is detected from the content.
    pub fn open(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        Self::read(path.as_ref(), options, None)
    }

    fn read(path: &Path, options: &LoadOptions, fetch_20b: Option<Fetch>) -> Result<Self> {
        Self::change_and_build(Checkpoint::open(path)?, path, true, options, fetch_20b)
    }

    /// Loads a checkpoint that was opened from `path`.
    pub(crate) fn from_checkpoint(
        checkpoint: Checkpoint,
        path: &Path,
        options: &LoadOptions,
    ) -> Result<Self> {
        Self::change_and_build(checkpoint, path, false, options, None)
    }

    /// The checkpoint `is_file` if it is the file or folder at `path`, unchanged.
    fn change_and_build(
        mut checkpoint: Checkpoint,
        path: &Path,
        is_file: bool,
        options: &LoadOptions,
        fetch_20b: Option<Fetch>,
    ) -> Result<Self> {
        let original = checkpoint.tensors.clone();
        let calibration = prepare(&mut checkpoint, options, fetch_20b)?;
        quantized::watch(options, is_file.then_some(path), &original, &mut checkpoint.tensors)?;
        let model = Self::build(checkpoint, options, fetch_20b).map_err(|error| error.in_file(path));
        if let Some(calibration) = calibration {
            calibration.tell_outcome()?;
        }
        model
    }
}

/// Makes the changes to the tensors that `options` ask for. The work waits until they are read, and so does
/// the calibration that they come from, if there is one.
pub(crate) fn prepare(
    checkpoint: &mut Checkpoint,
    options: &LoadOptions,
    fetch_20b: Option<Fetch>,
) -> Result<Option<Arc<Calibration>>> {
    if options.calibration.is_some() && !options.quant.is_some_and(|dtype| dtype.is_quantized()) {
        return Err(Error::invalid("calibration needs a quantized type to round to, such as Q4_0 or R4"));
    }
    for (path, alpha) in &options.loras {
        checkpoint.merge_lora(path, *alpha)?;
    }
    let mut calibration = None;
    if let Some(dtype) = options.quant {
        let source = checkpoint.clone();
        let is_calibrated = options.calibration.is_some() || needs_calibration(dtype);
        let matrices = quantize_tensors(&mut checkpoint.tensors, dtype, is_calibrated)?;
        if is_calibrated && !matrices.is_empty() {
            calibration =
                Some(Calibration::attach(source, &matrices, &mut checkpoint.tensors, options, fetch_20b));
        }
    }
    if let Some(path) = &options.tuned_state {
        checkpoint.load_state(path)?;
    }
    options.check_size(checkpoint)?;
    Ok(calibration)
}
