//! Small files that change a model: LoRA adapters and tuned initial states.

use std::path::Path;

use redpoll_core::{DType, quantize::Rounding};

use crate::{
    Architecture, Checkpoint, Format, RwkvVersion, Tensor, Tensors, balance,
    checkpoint::folder_of,
    decoder::{EMBEDDING, HEAD},
    error::{Quoted, Result, ensure, error},
    rwkv::{
        self,
        dialect::{Dialect, blinkdl_name},
    },
    settings::Settings,
    tensor::ByName,
    transformers::{decoder::adapter_target, open_weights},
};

/// How a pair of factors is stored. The update is `B · A`, with `A` as `[rank, in]`.
#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Plain,
    /// web-rwkv's.
    TransposedA,
    /// PEFT's for embeddings, whose rows are the inputs.
    TransposedUpdate,
}

/// What follows a module's name in the names of `A` and `B`.
const FACTORS: [(&str, &str, Layout); 5] = [
    (".lora_A", ".lora_B", Layout::Plain),
    (".lora_A.weight", ".lora_B.weight", Layout::Plain),
    (".lora_A.default.weight", ".lora_B.default.weight", Layout::Plain),
    (".lora.0", ".lora.1", Layout::TransposedA),
    (".lora_embedding_A", ".lora_embedding_B", Layout::TransposedUpdate),
];

/// Each layer's initial state, from a `.pth` or `.st` file, in the orientation of the flat state.
pub fn read_tuned_state(
    path: &Path,
    version: RwkvVersion,
    layers: usize,
    shape: [usize; 3],
) -> Result<Vec<Tensor>> {
    let read = || {
        if version == RwkvVersion::V4 {
            return Err(no_tuned_state());
        }
        let (format, mut states) = open_weights(path)?;
        let dialect = if format == Format::Safetensors { Dialect::WebRwkv } else { Dialect::BlinkDl };
        dialect.adopt(&mut states, Some(version))?;
        let mut wanted = Vec::new();
        for name in (0..layers).map(state_name) {
            let state = states.take(&name)?;
            same_shape(&state, &shape).map_err(|error| error.in_tensor(&name))?;
            wanted.push(state);
        }
        match states.keys().next() {
            Some(name) => Err(error!(Invalid, "it is not a state of this model").in_tensor(name)),
            None => Ok(wanted),
        }
    };
    read().map_err(|error| error.in_file(path))
}

fn state_name(layer: usize) -> String {
    format!("blocks.{layer}.att.time_state")
}

fn no_tuned_state() -> crate::Error {
    error!(Unsupported, "only RWKV 5 and later can take a tuned state")
}

impl Checkpoint {
    /// Adds `B · A · alpha / rank` to each matrix that the adapter at `path` has factors for; its
    /// other tensors replace the model's. `path` is a file, or a PEFT folder. `alpha` defaults to the
    /// `adapter_config.json` beside the file, and without one to the rank.
    ///
    /// Merged matrices are F32, or Q8_0 where the model's was quantized: rounding back to a coarser
    /// type would erase most of the update. On an error the checkpoint is unchanged.
    pub fn merge_lora(&mut self, path: &Path, alpha: Option<f32>) -> Result<()> {
        let candidates = ["adapter_model.safetensors", "adapter_model.bin"].map(|name| path.join(name));
        let file = candidates.iter().find(|file| file.exists()).map_or(path, |file| file);
        self.tensors = self.with_lora(file, alpha).map_err(|error| error.in_file(file))?;
        Ok(())
    }

    /// Takes the initial state of every layer from a `.pth` or `.st` file, in place of any that the
    /// model has. On an error the checkpoint is unchanged.
    pub fn load_state(&mut self, path: &Path) -> Result<()> {
        let Architecture::Rwkv(config) = &self.architecture else {
            return Err(no_tuned_state().in_file(path));
        };
        let head_size = config.width / config.heads;
        let states =
            read_tuned_state(path, config.version, config.layers, [config.heads, head_size, head_size])?;
        self.tensors.extend(states.into_iter().enumerate().map(|(layer, state)| (state_name(layer), state)));
        Ok(())
    }

    fn with_lora(&self, file: &Path, alpha: Option<f32>) -> Result<Tensors> {
        let (_, mut adapter) = open_weights(file)?;
        let strength = Strength::read(folder_of(file), alpha)?;
        adapter.rename(|name| {
            name.strip_prefix("base_model.model.").unwrap_or(name).replace(".base_layer.", ".")
        })?;
        let mut pairs = take_pairs(&mut adapter)?;
        ensure!(!pairs.is_empty(), Invalid, "this is not a LoRA adapter: it has no lora_A tensor");

        let mut tensors = self.tensors.clone();
        let mut target: fn(&str) -> String = str::to_owned;
        match &self.architecture {
            Architecture::Rwkv(config) => {
                target = blinkdl_name;
                let is_web_rwkv = pairs.iter().any(|pair| pair.layout == Layout::TransposedA);
                let dialect = if is_web_rwkv { Dialect::WebRwkv } else { Dialect::of_names(&adapter) };
                dialect.adopt(&mut adapter, Some(config.version))?;
                rwkv::reshape(&mut adapter, config)?;
            }
            Architecture::Encoder(_) => return Err(error!(Unsupported, "an encoder cannot take an adapter")),
            Architecture::Decoder(config) => {
                for pair in &mut pairs {
                    pair.target = adapter_target(config.family, &pair.target)?;
                }
                for (name, tensor) in std::mem::take(&mut adapter) {
                    adapter.add(adapter_target(config.family, &name)?, tensor)?;
                }
                // An adapter changes the embedding and the head separately, so it ends their tie.
                let mut changed = pairs.iter().map(|pair| &pair.target).chain(adapter.keys());
                if changed.any(|name| name == EMBEDDING || name == HEAD) && !tensors.contains_key(HEAD) {
                    tensors.insert(HEAD.to_owned(), self.tensors.require(EMBEDDING)?.clone());
                    let of_embedding = self.tensors.get(&balance::name(EMBEDDING));
                    tensors.extend(of_embedding.map(|factors| (balance::name(HEAD), factors.clone())));
                }
            }
        }

        let mut change = |name: &str, make: &dyn Fn(&Tensor) -> Result<Tensor>| -> Result<()> {
            let factors = tensors.remove(&balance::name(name));
            let base = tensors.get_mut(name);
            let base =
                base.ok_or_else(|| error!(MissingTensor, "the model has no tensor {}", Quoted(name)))?;
            if factors.is_some() {
                *base = balance::folded(base, factors.as_ref(), DType::Q8_0)?;
            }
            *base = make(base).map_err(|error| error.in_tensor(name))?;
            Ok(())
        };
        for (name, replacement) in &adapter {
            change(name, &|base| same_shape(replacement, base.shape()).map(|()| replacement.clone()))?;
        }
        for pair in &pairs {
            change(&target(&pair.target), &|base| pair.merge(base, &strength))?;
        }
        Ok(tensors)
    }
}

fn same_shape(tensor: &Tensor, expected: &[usize]) -> Result<()> {
    let shape = tensor.shape();
    ensure!(shape == expected, BadShape, "its shape is {shape:?}, but the model needs {expected:?}");
    Ok(())
}

/// What scales an update.
struct Strength {
    alpha: Option<f32>,
    /// Whether `alpha` is divided by the root of the rank.
    rank_stabilised: bool,
}

impl Strength {
    fn read(folder: &Path, alpha: Option<f32>) -> Result<Self> {
        let settings = Settings::open_if_present(&folder.join("adapter_config.json"))?.unwrap_or_default();
        settings.allow_only("peft_type", &["LORA".into()])?;
        for key in ["use_dora", "use_qalora", "fan_in_fan_out", "lora_bias"] {
            settings.allow_only(key, &[false.into()])?;
        }
        for key in ["alpha_pattern", "layer_replication", "alora_invocation_tokens", "target_parameters"] {
            settings.allow_only(key, &[serde_json::json!({}), serde_json::json!([])])?;
        }
        // The other ways to start, such as PiSSA, change the base model too.
        let starts = [true.into(), false.into(), "gaussian".into(), "eva".into(), "orthogonal".into()];
        settings.allow_only("init_lora_weights", &starts)?;
        let alpha = alpha.or(settings.number("lora_alpha")?.map(|alpha| alpha as f32));
        ensure!(alpha.is_none_or(f32::is_finite), Invalid, "alpha is not a finite number");
        Ok(Self { alpha, rank_stabilised: settings.flag("use_rslora")? == Some(true) })
    }

    fn scale(&self, rank: usize) -> f32 {
        let rank = rank as f32;
        self.alpha.unwrap_or(rank) / if self.rank_stabilised { rank.sqrt() } else { rank }
    }
}

/// The update of one matrix: `up` is `[out, rank]` and `down` is `[rank, in]`.
struct Pair {
    target: String,
    layout: Layout,
    up: Tensor,
    down: Tensor,
}

fn take_pairs(adapter: &mut Tensors) -> Result<Vec<Pair>> {
    let mut pairs = Vec::new();
    for (suffix_a, suffix_b, layout) in FACTORS {
        let modules: Vec<String> =
            adapter.keys().filter_map(|name| Some(name.strip_suffix(suffix_a)?.into())).collect();
        for module in modules {
            let (a, b) = (
                adapter.take(&format!("{module}{suffix_a}"))?,
                adapter.take(&format!("{module}{suffix_b}"))?,
            );
            let transposed = |factor: Tensor| factor.transposed().map_err(|error| error.in_tensor(&module));
            let (up, down) = match layout {
                Layout::Plain => (b, a),
                Layout::TransposedA => (b, transposed(a)?),
                Layout::TransposedUpdate => (transposed(a)?, transposed(b)?),
            };
            pairs.push(Pair { target: format!("{module}.weight"), layout, up, down });
        }
    }
    Ok(pairs)
}

impl Pair {
    fn merge(&self, base: &Tensor, strength: &Strength) -> Result<Tensor> {
        let (rank, columns) = match (base.shape(), self.up.shape(), self.down.shape()) {
            (&[rows, columns], &[out, rank], down) if out == rows && down == [rank, columns] => {
                (rank, columns)
            }
            (base, up, down) => {
                return Err(error!(BadShape, "factors {up:?} and {down:?} do not make {base:?}"));
            }
        };
        let dtype = if base.dtype().is_quantized() { DType::Q8_0 } else { DType::F32 };
        let (up, down, scale) = (self.up.clone(), self.down.clone(), strength.scale(rank));
        Ok(base.clone().derive(dtype, base.shape(), move |base| {
            let (up, down) = (up.to_f32()?, down.to_f32()?);
            base.rewrite(dtype, Rounding::default(), &|first, values: &mut [f32]| {
                for (row, weights) in
                    values.chunks_exact_mut(columns).zip(up[first * rank..].chunks_exact(rank))
                {
                    for (weight, direction) in weights.iter().zip(down.chunks_exact(columns)) {
                        let weight = weight * scale;
                        row.iter_mut().zip(direction).for_each(|(value, step)| *value += weight * step);
                    }
                }
            })
        }))
    }
}
