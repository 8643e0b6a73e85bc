//! Quantizing to suit the inputs that each matrix gets.
//!
//! ```text
//! stand-in = the model in R8, which is quick and nearly exact
//! windows = the user's text, or one that the stand-in writes
//! for each layer, and then the head:
//!     run it on every window, and sum the moments of each matrix's inputs
//!     round the original matrices by those moments
//! ```
//!
//! A saved state is tied to the bytes that `--quant R4` and `R5` make. So the seeds, the constants and the
//! sampling here and in `redpoll-calibration` are as fixed as a file format.

mod reading;
mod text;

use std::{
    collections::BTreeMap,
    io::{self, Write},
    sync::{Arc, OnceLock},
};

use redpoll_calibration::{Metric, Summed, Unusable};
use redpoll_core::backend::Weights;
use redpoll_cpu::{Cpu, Pool};
use redpoll_formats::{Checkpoint, Error as FileError, ErrorKind as FileErrorKind, Tensor, Tensors, balance};

use self::reading::Reading;
use crate::{
    DType, DownloadStage, Error, LoadOptions, Model, Result, language::Fetch, quantizing::quantize_tensors,
};

/// The most matrices that a warning names.
const NAMED_IN_WARNING: usize = 3;

/// The calibration of one model, which runs when it is first needed.
pub(crate) struct Calibration {
    source: Checkpoint,
    /// The matrices to calibrate, each as plain rounding would make it.
    plain: Tensors,
    options: LoadOptions,
    fetch_20b: Option<Fetch>,
    outcome: OnceLock<Result<Outcome>>,
}

pub(crate) struct Outcome {
    /// The matrices that could be calibrated, and their balances.
    tensors: Tensors,
    failures: BTreeMap<String, Unusable>,
}

impl Calibration {
    /// Has the `matrices` among `tensors`, which are rounded plainly from `source`, come from a calibration.
    pub fn attach(
        source: Checkpoint,
        matrices: &[String],
        tensors: &mut Tensors,
        options: &LoadOptions,
        fetch_20b: Option<Fetch>,
    ) -> Arc<Self> {
        let plain = matrices.iter().map(|name| (name.clone(), tensors[name].clone())).collect();
        let calibration =
            Arc::new(Self { source, plain, options: options.clone(), fetch_20b, outcome: OnceLock::new() });
        for (name, plain) in &calibration.plain {
            tensors.insert(name.clone(), calibration.result(name.clone(), plain.clone()));
            if plain.dtype().is_rotated() {
                let ones = Tensor::from_f32(&[plain.columns()], &vec![1.0; plain.columns()]);
                tensors.insert(balance::name(name), calibration.result(balance::name(name), ones));
            }
        }
        calibration
    }

    /// The tensor that the calibration makes under `name`, or `otherwise`.
    fn result(self: &Arc<Self>, name: String, otherwise: Tensor) -> Tensor {
        let calibration = self.clone();
        let shape = otherwise.shape().to_vec();
        Tensor::computed(otherwise.dtype(), &shape, move || {
            let outcome = calibration
                .run()
                .map_err(|error| FileError::new(FileErrorKind::Invalid, error.to_string()))?;
            Ok(outcome.tensors.get(&name).unwrap_or(&otherwise).bytes()?.to_vec())
        })
    }

    /// Calibrates, unless that is done.
    pub fn run(&self) -> Result<&Outcome> {
        self.outcome.get_or_init(|| self.calibrate()).as_ref().map_err(Error::clone)
    }

    /// If it has run, gives its error, or writes its warnings to standard error.
    pub fn tell_outcome(&self) -> Result<()> {
        if self.outcome.get().is_some() {
            for warning in self.run()?.warnings() {
                let _ = writeln!(io::stderr(), "redpoll: {warning}");
            }
        }
        Ok(())
    }

    fn calibrate(&self) -> Result<Outcome> {
        let mut stand_in = self.source.clone();
        quantize_tensors(&mut stand_in.tensors, DType::R8, false)?;
        // Nothing else that the caller has set may change the result.
        let mut options = LoadOptions::default().threads(self.options.threads);
        options.tokenizer.clone_from(&self.options.tokenizer);
        let model = Model::build(stand_in, &options, self.fetch_20b)?;
        let windows = text::windows(&model, &self.options)?;

        let cpu = &mut Cpu::new(model.0.isa, model.0.threads);
        let mut reading = Reading::new(&model, windows, cpu)?;
        // An expert that no token chooses is never seen at all.
        let failures = self.plain.keys().map(|name| (name.clone(), Unusable::TooFewTokens)).collect();
        let mut outcome = Outcome { tensors: Tensors::new(), failures };
        let stages = reading.stages();
        for stage in 0..stages {
            self.options.report(DownloadStage::Calibrating, stage as u64, stages as u64);
            for (names, moments) in reading.read(stage, cpu, |name| self.plain.contains_key(name))? {
                let names: Vec<_> =
                    names.iter().map(|name| &**name).filter(|name| self.plain.contains_key(*name)).collect();
                match moments.finish(cpu)? {
                    Ok(moments) => self.round(&names, &moments, cpu.pool(), &mut outcome)?,
                    Err(cause) => outcome.failures.extend(names.iter().map(|&name| (name.into(), cause))),
                }
            }
        }
        self.options.report(DownloadStage::Calibrating, stages as u64, stages as u64);
        Ok(outcome)
    }

    /// Rounds the matrices called `names`, which all read the inputs that have these `moments`.
    fn round(&self, names: &[&str], moments: &Summed, pool: &mut Pool, outcome: &mut Outcome) -> Result<()> {
        let mut metric = None;
        for &name in names {
            let dtype = self.plain[name].dtype();
            let shared = metric.take().filter(|metric: &Metric| metric.suits(dtype));
            let metric = match shared.map_or_else(|| Metric::new(moments, dtype, pool), Ok) {
                Ok(found) => metric.insert(found),
                Err(cause) => {
                    outcome.failures.insert(name.into(), cause);
                    continue;
                }
            };
            let tensor = &self.source.tensors[name];
            let stored = tensor.bytes()?;
            let factors = self.source.tensors.get(&balance::name(name)).map(Tensor::to_f32).transpose()?;
            let shape = [tensor.shape()[0], tensor.columns()];
            let original =
                Weights { balance: factors.as_deref(), ..Weights::new(tensor.dtype(), shape, &stored) };
            let damaged =
                |cause| FileError::new(FileErrorKind::Invalid, format!("tensor \"{name}\": {cause}"));
            let bytes = metric.round(&original, dtype, pool).map_err(damaged)?;
            outcome.tensors.insert(name.into(), Tensor::from_bytes(dtype, &shape, bytes)?);
            if let Some(factors) = metric.balance() {
                outcome.tensors.insert(balance::name(name), Tensor::from_f32(&[factors.len()], factors));
            }
            outcome.failures.remove(name);
        }
        Ok(())
    }
}

impl Outcome {
    /// A line for each cause that kept some matrices from being calibrated.
    pub fn warnings(&self) -> Vec<String> {
        let mut by_cause = BTreeMap::<String, Vec<&str>>::new();
        self.failures
            .iter()
            .for_each(|(name, cause)| by_cause.entry(cause.to_string()).or_default().push(name));
        let line = |(cause, names): (String, Vec<&str>)| {
            let (named, others) = names.split_at(names.len().min(NAMED_IN_WARNING));
            let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
            format!("a matrix was rounded without calibration because {cause}: {}{more}", named.join(", "))
        };
        by_cause.into_iter().map(line).collect()
    }
}
