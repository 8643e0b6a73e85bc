//! Running a model's last layers on a GPU. This is all that knows whether the build has a GPU back end.

#[cfg(not(feature = "gpu"))]
mod absent;
#[cfg(feature = "gpu")]
mod resident;
#[cfg(feature = "gpu")]
mod session;
#[cfg(feature = "gpu")]
mod weights;

use std::{
    env,
    io::{self, Write},
    ops::Range,
    sync::Once,
};

use redpoll_formats::Tensors;
#[cfg(feature = "gpu")]
pub(crate) use redpoll_gpu::Device;

#[cfg(not(feature = "gpu"))]
pub(crate) use self::absent::*;
#[cfg(feature = "gpu")]
pub(crate) use self::{resident::Resident, session::Session, weights::Offloaded};
use crate::{
    Error, Result,
    arch::{Blueprint, ScratchSizes},
};

/// A GPU that [`LoadOptions::gpu`](crate::LoadOptions::gpu) can name.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// The driver's name for it.
    pub name: String,
    /// Vulkan, Metal or DX12.
    pub api: &'static str,
    /// Whether it is a program that imitates a GPU.
    pub is_software: bool,
}

/// Parts of a network that are to join those on a GPU.
#[cfg_attr(not(feature = "gpu"), expect(dead_code, reason = "there is nothing to upload to"))]
pub(crate) struct Upload<'a> {
    pub blueprint: &'a Blueprint,
    pub scratch: &'a ScratchSizes,
    /// Where to find each of the layers just before the GPU's first, in order.
    pub layers: Vec<&'a Tensors>,
    pub head: Option<&'a Tensors>,
}

/// One sequence's part of a step: its slots on the device, its position, and its rows.
pub(crate) type Share<'a> = (&'a mut Option<Resident>, usize, Range<usize>);

/// This machine's adapters. Listing them loads the drivers.
pub fn adapters() -> Vec<Adapter> {
    #[cfg(feature = "gpu")]
    return redpoll_gpu::adapters()
        .into_iter()
        .map(|info| Adapter { name: info.name, api: info.backend, is_software: info.is_software })
        .collect();
    #[cfg(not(feature = "gpu"))]
    Vec::new()
}

/// The adapter with `name`, or else the one that `REDPOLL_GPU` asks for, or else the best. If there is
/// none, the first such call says so on standard error.
pub(crate) fn open(name: Option<&str>) -> Result<Option<Device>> {
    static NOTICE: Once = Once::new();
    let setting = env::var("REDPOLL_GPU").ok().filter(|setting| !setting.is_empty());
    let wants_software = setting.as_deref() == Some("software");
    let device = match name {
        Some(name) => Device::open(Some(name), wants_software)?,
        None if wants_software => match adapters().into_iter().find(|adapter| adapter.is_software) {
            Some(adapter) => Device::open(Some(&adapter.name), true)?,
            None => None,
        },
        None => Device::open(setting.as_deref(), false)?,
    };
    if device.is_none() {
        let cause = if cfg!(feature = "gpu") { "no GPU was found" } else { "this build has no GPU back end" };
        NOTICE.call_once(|| drop(writeln!(io::stderr(), "redpoll: {cause}, so the model stays on the CPU")));
    }
    Ok(device)
}

/// How many of the `wanted` last layers can go to a GPU. The first call that gives fewer says why on
/// standard error.
pub(crate) fn possible_layers(blueprint: &Blueprint, wanted: usize) -> usize {
    static NOTICE: Once = Once::new();
    let most = blueprint.gpu_layers();
    if wanted <= most || most == blueprint.layer_count() {
        return wanted;
    }
    NOTICE.call_once(|| drop(writeln!(io::stderr(), "redpoll: layers with experts stay on the CPU")));
    most
}

/// Reads a number of layers, or `all`.
pub fn parse_gpu_layers(text: &str) -> Result<usize> {
    let count = if text.eq_ignore_ascii_case("all") { Ok(usize::MAX) } else { text.parse() };
    count.map_err(|_| Error::invalid(format!("{text:?} is neither a number of layers nor \"all\"")))
}

/// The layers that `REDPOLL_GPU_LAYERS` asks for, in the interfaces that have no argument for them.
pub fn gpu_layers_from_environment() -> Result<usize> {
    match env::var_os("REDPOLL_GPU_LAYERS").filter(|count| !count.is_empty()) {
        None => Ok(0),
        Some(count) => parse_gpu_layers(count.to_string_lossy().trim())
            .map_err(|error| Error::invalid(format!("REDPOLL_GPU_LAYERS: {error}"))),
    }
}
