//! Finds the machine's adapters, and chooses one.

use std::sync::OnceLock;

use redpoll_core::backend::BackendError;
use wgpu::{Backend, DeviceType};

use crate::{Result, fork};

/// Allocations fail beyond this percentage of what the system offers the process. Past all of it,
/// drivers move memory to the host without a word, and decoding becomes many times slower.
const BUDGET_PERCENT: u8 = 97;

/// The tiled product needs 23 KiB, and the largest heads 20.
const WORKGROUP_BYTES: u32 = 24 << 10;
const WORKGROUP_THREADS: u32 = 256;

/// A graphics card, or a driver that imitates one, as one programming interface sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AdapterInfo {
    /// As the driver gives it.
    pub name: String,
    /// `Vulkan`, `Metal` or `DX12`.
    pub backend: &'static str,
    /// `discrete`, `integrated`, `virtual`, `software` or `other`.
    pub kind: &'static str,
    /// Whether it runs on the CPU.
    pub is_software: bool,
    /// The driver's name and version, where known.
    pub driver: String,
}

pub(crate) struct Adapter {
    pub raw: wgpu::Adapter,
    pub info: AdapterInfo,
}

/// The adapters that can run the kernels, best first. The first call loads the drivers, and a child
/// that is forked after that has none.
pub fn adapters() -> Vec<AdapterInfo> {
    all().iter().map(|adapter| adapter.info.clone()).collect()
}

fn all() -> &'static [Adapter] {
    static ALL: OnceLock<Vec<Adapter>> = OnceLock::new();
    if fork::is_child() {
        return &[];
    }
    ALL.get_or_init(|| {
        fork::claim_drivers();
        let backends = wgpu::Backends::VULKAN | wgpu::Backends::METAL | wgpu::Backends::DX12;
        // wgpu panics on a system for which it has no back end at all.
        if !wgpu::Instance::enabled_backend_features().intersects(backends) {
            return Vec::new();
        }
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
            backends,
            flags: wgpu::InstanceFlags::empty().with_env(),
            memory_budget_thresholds: wgpu::MemoryBudgetThresholds {
                for_resource_creation: Some(BUDGET_PERCENT),
                for_device_loss: None,
            },
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        });
        let mut found = pollster::block_on(instance.enumerate_adapters(backends));
        found.retain(is_capable);
        // Where a card has both, Vulkan has subgroups and packed dots, and DX12 only with a newer compiler.
        found
            .sort_by_key(|raw| (kind(raw.get_info().device_type).0, raw.get_info().backend == Backend::Dx12));
        found.into_iter().map(|raw| Adapter { info: describe(raw.get_info()), raw }).collect()
    })
}

fn is_capable(adapter: &wgpu::Adapter) -> bool {
    let limits = adapter.limits();
    adapter.get_downlevel_capabilities().flags.contains(wgpu::DownlevelFlags::COMPUTE_SHADERS)
        && limits.max_compute_workgroup_storage_size >= WORKGROUP_BYTES
        && limits.max_compute_invocations_per_workgroup >= WORKGROUP_THREADS
}

/// A rank, in which less is better, and a name.
fn kind(device_type: DeviceType) -> (u8, &'static str) {
    match device_type {
        DeviceType::DiscreteGpu => (0, "discrete"),
        DeviceType::IntegratedGpu => (1, "integrated"),
        DeviceType::VirtualGpu => (2, "virtual"),
        DeviceType::Other => (3, "other"),
        DeviceType::Cpu => (4, "software"),
    }
}

fn describe(info: wgpu::AdapterInfo) -> AdapterInfo {
    AdapterInfo {
        backend: match info.backend {
            Backend::Metal => "Metal",
            Backend::Dx12 => "DX12",
            _ => "Vulkan",
        },
        kind: kind(info.device_type).1,
        is_software: info.device_type == DeviceType::Cpu,
        driver: format!("{} {}", info.driver, info.driver_info).trim().to_owned(),
        name: info.name,
    }
}

/// The adapter that [`crate::Device::open`] describes.
pub(crate) fn choose(name: Option<&str>, allow_software: bool) -> Result<Option<&'static Adapter>> {
    fork::check()?;
    Ok(position(&adapters(), name, allow_software)?.map(|index| &all()[index]))
}

fn position(adapters: &[AdapterInfo], name: Option<&str>, allow_software: bool) -> Result<Option<usize>> {
    let is_allowed = |info: &AdapterInfo| allow_software || !info.is_software;
    let Some(name) = name else { return Ok(adapters.iter().position(is_allowed)) };
    let label = |info: &AdapterInfo| format!("{} ({})", info.name, info.backend);
    let is_named = |info: &AdapterInfo| label(info).to_lowercase().contains(&name.to_lowercase());
    if let Some(index) = adapters.iter().position(|info| is_named(info) && is_allowed(info)) {
        return Ok(Some(index));
    }
    Err(BackendError::new(match adapters.iter().find(|info| is_named(info)) {
        Some(info) => format!("{} is a software adapter, which only REDPOLL_GPU=software allows", info.name),
        None if adapters.is_empty() => format!("no GPU is named {name:?}: this machine has no adapter"),
        None => {
            let labels: Vec<_> = adapters.iter().map(label).collect();
            format!("no GPU is named {name:?}: the adapters are {}", labels.join(", "))
        }
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_pick_adapters_and_software_needs_permission() {
        let adapters =
            [("Big Card", "Vulkan"), ("Big Card", "DX12"), ("Imitation", "Vulkan")].map(|(name, backend)| {
                AdapterInfo {
                    name: name.into(),
                    backend,
                    kind: "other",
                    is_software: name == "Imitation",
                    driver: String::new(),
                }
            });
        assert_eq!(position(&adapters, None, true).unwrap(), Some(0));
        assert_eq!(position(&adapters, Some("card (dx12"), false).unwrap(), Some(1));
        assert_eq!(position(&adapters, Some("IMIT"), true).unwrap(), Some(2));
        assert_eq!(position(&adapters[2..], None, false).unwrap(), None);
        assert!(
            position(&adapters, Some("imit"), false).unwrap_err().message.contains("REDPOLL_GPU=software")
        );
        assert!(
            position(&adapters, Some("x9"), true).unwrap_err().message.contains("Big Card (DX12), Imitation")
        );
    }
}
