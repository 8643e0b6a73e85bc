//! A model's weights, and which device has each part.

use std::sync::Arc;

use redpoll_core::backend::SlotShape;
use redpoll_cpu::{Cpu, State as Memory};
use redpoll_formats::{Architecture, Checkpoint, EncoderConfig};

use crate::{
    arch::{self, Blueprint, Cost, Entrance, Habits, Head, Layer, Ledger, Loaded, Loader, ScratchSizes},
    encoder::Encoder,
    offload::{self, Device, Offloaded, Upload},
};

/// The first layers are on the CPU and the rest on a GPU. So a step crosses over once, and only the
/// rows that have an output come back. Clones share every part.
#[derive(Clone)]
pub(crate) struct Network {
    pub blueprint: Arc<Blueprint>,
    /// Shared by all placements of one loaded model, and by nothing else.
    pub entrance: Arc<Entrance>,
    pub layers: Vec<Arc<Layer<Cpu>>>,
    /// `None` if the GPU has it.
    pub head: Option<Arc<Head<Cpu>>>,
    pub offloaded: Option<Offloaded>,
    /// An embedding model or a reranker has this in place of layers and a head, always on the CPU.
    pub encoder: Option<Arc<Encoder>>,
    /// The slot of each layer.
    pub state_shape: Arc<[SlotShape]>,
    /// The state before any token, which every new one is a fork of.
    pub blank: Memory,
    pub scratch: Arc<ScratchSizes>,
    pub habits: Habits,
    pub cost: Cost,
    /// A hash of the tensors as they were loaded, and of the settings that change results. Saved
    /// states carry it, so its definition must never change.
    pub fingerprint: u128,
}

impl Network {
    /// Checks every tensor's shape and copies it to the CPU, or straight to a GPU if it is in the
    /// number of last layers given with that. A tensor left over is an error.
    pub fn load(
        cpu: &mut Cpu,
        checkpoint: &Checkpoint,
        exact_cache: bool,
        gpu: Option<(Device, usize)>,
    ) -> Loaded<Self> {
        if let Architecture::Encoder(config) = &checkpoint.architecture {
            return Self::load_encoder(cpu, checkpoint, config);
        }
        let tensors = &checkpoint.tensors;
        let blueprint = Arc::new(Blueprint::of(checkpoint)?);
        let scratch = Arc::new(arch::survey(&blueprint, tensors)?);
        let total = blueprint.layer_count();
        let gpu_layers = gpu.as_ref().map_or(0, |&(_, wanted)| offload::possible_layers(&blueprint, wanted));

        let mut ledger = Ledger::default();
        let loader = &mut Loader::new(cpu, tensors, &mut ledger).keeping();
        // The two largest tensors go first, while there is the most room for their source pages.
        let entrance = Arc::new(Entrance::load(loader, &blueprint)?);
        let head = (gpu_layers <= total).then(|| Head::load_beside(loader, &blueprint, &entrance));
        let head = head.transpose()?.map(Arc::new);
        let layers =
            (0..total.saturating_sub(gpu_layers)).map(|index| Layer::load(loader, &blueprint, index));
        let layers = layers.map(|layer| layer.map(Arc::new)).collect::<Loaded<_>>()?;

        let state_shape: Arc<[_]> = blueprint.slots(exact_cache).collect();
        let mut blank = Memory::new(&state_shape)?;
        if let Some(flat) = blueprint.tuned_state(loader)? {
            blank.import_flat(0..total, &flat, None)?;
        }
        let mut network = Self {
            habits: blueprint.habits,
            blueprint,
            entrance,
            layers,
            head,
            offloaded: None,
            encoder: None,
            state_shape,
            blank,
            scratch,
            cost: Cost::default(),
            fingerprint: 0,
        };
        if let Some((device, _)) = gpu.filter(|_| gpu_layers > 0) {
            let upload = Upload {
                blueprint: &network.blueprint,
                scratch: &network.scratch,
                layers: vec![tensors; network.gpu_layers()],
                head: network.head.is_none().then_some(tensors),
            };
            network.offloaded = Some(Offloaded::new(device, &network.state_shape).with(upload, &mut ledger)?);
        }
        let fingerprint = ledger.close(tensors)? ^ network.blueprint.settings_hash;
        Ok(Self { cost: ledger.cost, fingerprint, ..network })
    }

    fn load_encoder(cpu: &mut Cpu, checkpoint: &Checkpoint, config: &EncoderConfig) -> Loaded<Self> {
        let blueprint = Arc::new(Blueprint::of(checkpoint)?);
        let mut ledger = Ledger::default();
        let loader = &mut Loader::new(cpu, &checkpoint.tensors, &mut ledger);
        let entrance = Entrance::load(loader, &blueprint)?;
        let encoder = Encoder::load(loader, config, entrance.embedding.clone())?;
        Ok(Self {
            entrance: Arc::new(entrance),
            layers: Vec::new(),
            head: None,
            offloaded: None,
            encoder: Some(Arc::new(encoder)),
            state_shape: Arc::new([]),
            blank: Memory::new(&[])?,
            scratch: Arc::default(),
            habits: blueprint.habits,
            fingerprint: ledger.close(&checkpoint.tensors)? ^ blueprint.settings_hash,
            cost: ledger.cost,
            blueprint,
        })
    }

    /// Fails where [`Network::load`] would for a tensor's name or shape, without reading any matrix.
    pub fn check(checkpoint: &Checkpoint) -> Loaded<()> {
        if let Architecture::Encoder(_) = checkpoint.architecture {
            // Opening its file has checked every shape.
            return Ok(());
        }
        arch::survey(&Blueprint::of(checkpoint)?, &checkpoint.tensors).map(drop)
    }

    /// The same network with at least its last `count` layers on a GPU: on `device`, unless it has one.
    /// The weights come from the CPU's memory, so the model's file is not needed.
    pub fn offload(&self, device: Device, count: usize) -> Loaded<Self> {
        let mut network = self.clone();
        let total = self.blueprint.layer_count();
        let count = offload::possible_layers(&self.blueprint, count);
        if count == 0 || self.encoder.is_some() {
            return Ok(network);
        }
        let layers = network.layers.split_off(total.saturating_sub(count).min(self.layers.len()));
        let head = network.head.take_if(|_| count > total);
        let upload = Upload {
            blueprint: &self.blueprint,
            scratch: &self.scratch,
            layers: layers.iter().map(|layer| &layer.tensors).collect(),
            head: head.as_ref().map(|head| &head.tensors),
        };
        let before = network.offloaded.unwrap_or_else(|| Offloaded::new(device, &self.state_shape));
        Ok(Self { offloaded: Some(before.with(upload, &mut Ledger::default())?), ..network })
    }

    pub fn gpu_layers(&self) -> usize {
        self.blueprint.layer_count() - self.layers.len()
    }

    /// Floats in the flat form of a state, which it has if all its slots are fixed.
    pub fn flat_state_len(&self) -> Option<usize> {
        let len: Option<usize> = self.state_shape.iter().map(|slot| Some(slot.fixed()?.flat_len())).sum();
        len.filter(|&len| len > 0)
    }
}
