//! Loading and quantizing model files.

use std::{ops::ControlFlow, path::Path};

use redpoll::{DType, LoadOptions, Model, compat};
use redpoll_core::quantize::Rounding;
use redpoll_formats::{Architecture, Checkpoint, Error, ErrorKind, Format, ggmf};

use crate::error::{Failure, Result, flags::*};

/// The quantized type called `name`, in any letter case.
pub fn quantized_type(name: &[u8]) -> Result<DType> {
    let name = String::from_utf8_lossy(name);
    name.parse().ok().filter(|dtype: &DType| dtype.is_quantized()).ok_or_else(|| {
        let known: Vec<_> = DType::NAMED.iter().filter(|dtype| dtype.is_quantized()).collect();
        Failure::new(ARGS | DATA_TYPE, format!("{name:?} is not a quantized format: use one of {known:?}"))
    })
}

/// Loads an RWKV model. An unquantized one becomes what [`quantize`] would write for `target`.
pub fn load(path: &Path, threads: usize, target: Option<DType>) -> Result<Model> {
    let mut checkpoint = open_rwkv(path)?;
    if let Some(dtype) = target.filter(|_| quantized_to(&checkpoint).is_none()) {
        quantize_matrices(&mut checkpoint, dtype).map_err(|error| error.in_file(path))?;
    }
    let options = LoadOptions::default().threads(threads).gpu_layers(compat::gpu_layers_from_environment()?);
    Ok(compat::model_from_checkpoint(checkpoint, path, &options)?)
}

/// Writes `input` as a ggmf file of `dtype`. A failure leaves `output` as it was.
pub fn quantize(input: &Path, output: &Path, dtype: DType) -> Result<()> {
    // Opened as a model, because a ggmf file that is cut between two tensors is still well formed.
    let mut checkpoint = open_rwkv(input)?;
    if let (Ok(input), Ok(output)) = (input.canonicalize(), output.canonicalize())
        && output.starts_with(input)
    {
        return Err(Failure::argument(format!("the output {output:?} would overwrite the input")));
    }
    if let Some(present) = quantized_to(&checkpoint) {
        return Err(Failure::new(FILE, format!("{input:?} is already quantized, to {present}")));
    }
    let (in_input, carry_on) = (|error: Error| error.in_file(input), |_| ControlFlow::Continue(()));
    if checkpoint.format == Format::Ggmf {
        // This way keeps the input's order and stored shapes, as rwkv.cpp does.
        ggmf::File::open(input)?.quantized(dtype).map_err(in_input)?.write(output, carry_on)?;
    } else {
        quantize_matrices(&mut checkpoint, dtype).map_err(in_input)?;
        ggmf::write(&checkpoint, output, carry_on)?;
    }
    Ok(())
}

fn open_rwkv(path: &Path) -> Result<Checkpoint> {
    let checkpoint = Checkpoint::open(path)?;
    match checkpoint.architecture {
        Architecture::Rwkv(_) => Ok(checkpoint),
        _ => Err(Error::new(ErrorKind::Unsupported, "this is not an RWKV model").in_file(path).into()),
    }
}

fn quantized_to(checkpoint: &Checkpoint) -> Option<DType> {
    let of_tensors = checkpoint.tensors.values().map(|tensor| tensor.dtype());
    checkpoint.ggmf_type.into_iter().chain(of_tensors).find(|dtype| dtype.is_quantized())
}

/// Applies rwkv.cpp's rounding to its choice of tensors, each when it is read.
fn quantize_matrices(checkpoint: &mut Checkpoint, dtype: DType) -> std::result::Result<(), Error> {
    for (name, tensor) in &mut checkpoint.tensors {
        if ggmf::is_quantizable(name, tensor) {
            *tensor = tensor
                .converted(dtype, Rounding::Extremes)
                .map_err(|error| Error::new(error.kind(), format!("tensor {name:?}: {error}")))?;
        }
    }
    Ok(())
}
