//! A model's weights, and which device has each part.

use std::sync::Arc;

use redpoll_core::backend::StateShape;
use redpoll_cpu::{Cpu, Isa};
use redpoll_formats::{Architecture, Checkpoint};

use crate::{
    arch::{Cost, Entrance, Head, Layer, Ledger, Loaded, Loader, settings_hash},
    offload::{Device, Offloaded, Upload},
};

/// The first layers are on the CPU and the rest on a GPU. So a step crosses over once, and only the
/// rows that have an output come back. Clones share every part.
#[derive(Clone)]
pub(crate) struct Network {
    /// Shared by all placements of one loaded model, and by nothing else.
    pub entrance: Arc<Entrance>,
    pub layers: Vec<Arc<Layer<Cpu>>>,
    /// `None` if the GPU has it.
    pub head: Option<Arc<Head<Cpu>>>,
    pub offloaded: Option<Offloaded>,
    pub state_shape: StateShape,
    pub cost: Cost,
    /// A hash of the tensors as they were loaded, and of the settings that change results. Saved
    /// states carry it, so its definition must never change.
    pub fingerprint: u128,
    architecture: Architecture,
}

pub(crate) fn layer_count(architecture: &Architecture) -> usize {
    architecture.layers()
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
        let (Checkpoint { architecture, tensors, .. }, mut ledger) = (checkpoint, Ledger::default());
        let (total, wanted) = (layer_count(architecture), gpu.as_ref().map_or(0, |&(_, count)| count));
        let loader = Loader::new(cpu, tensors, &mut ledger).keeping();
        let mut network = Self::load_on_cpu(loader, architecture, exact_cache, wanted)?;
        if let Some((device, _)) = gpu {
            let layers = (network.layers.len()..total).map(|_| tensors).collect();
            let upload = Upload { architecture, layers, head: (wanted > total).then_some(tensors) };
            network.offloaded =
                Some(Offloaded::new(device, network.state_shape, total).with(upload, &mut ledger)?);
        }
        let fingerprint = ledger.close(tensors)? ^ settings_hash(architecture);
        Ok(Self { cost: ledger.cost, fingerprint, ..network })
    }

    /// Fails where [`Network::load`] would for a tensor's name or shape, without reading any matrix.
    pub fn check(checkpoint: &Checkpoint) -> Loaded<()> {
        let (mut cpu, mut ledger) = (Cpu::new(Isa::best(), 1), Ledger::default());
        let mut loader = Loader::new(&mut cpu, &checkpoint.tensors, &mut ledger);
        loader.skips_matrices = true;
        Self::load_on_cpu(loader, &checkpoint.architecture, false, 0)?;
        ledger.close(&checkpoint.tensors).map(drop)
    }

    fn load_on_cpu(
        mut loader: Loader<'_, Cpu>,
        architecture: &Architecture,
        exact_cache: bool,
        gpu_layers: usize,
    ) -> Loaded<Self> {
        let total = layer_count(architecture);
        // The two largest tensors go first, while there is the most room for their source pages.
        let entrance = Arc::new(Entrance::load(&mut loader, architecture, exact_cache)?);
        let head = (gpu_layers <= total).then(|| Head::load_beside(&mut loader, architecture, &entrance));
        let head = head.transpose()?.map(Arc::new);
        let layers = (0..total.saturating_sub(gpu_layers))
            .map(|index| Layer::load(&mut loader, architecture, index).map(Arc::new));
        Ok(Self {
            layers: layers.collect::<Loaded<_>>()?,
            head,
            offloaded: None,
            state_shape: entrance.state_shape,
            entrance,
            cost: Cost::default(),
            fingerprint: 0,
            architecture: architecture.clone(),
        })
    }

    /// The same network with at least its last `count` layers on a GPU: on `device`, unless it has one.
    /// The weights come from the CPU's memory, so the model's file is not needed.
    pub fn offload(&self, device: Device, count: usize) -> Loaded<Self> {
        let (mut network, total) = (self.clone(), layer_count(&self.architecture));
        let layers = network.layers.split_off(total.saturating_sub(count).min(self.layers.len()));
        let head = network.head.take_if(|_| count > total);
        let upload = Upload {
            architecture: &self.architecture,
            layers: layers.iter().map(|layer| &layer.tensors).collect(),
            head: head.as_ref().map(|head| &head.tensors),
        };
        let before = network.offloaded.unwrap_or_else(|| Offloaded::new(device, self.state_shape, total));
        Ok(Self { offloaded: Some(before.with(upload, &mut Ledger::default())?), ..network })
    }

    pub fn gpu_layers(&self) -> usize {
        layer_count(&self.architecture) - self.layers.len()
    }
}
