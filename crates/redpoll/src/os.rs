//! Everything that this crate asks of the operating system.

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

/// The memory that an engine may count on: the least that the machine, the control group and the limit on
/// the address space allow, less a margin for what no budget counts.
pub(crate) fn usable_memory() -> u64 {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let machine = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    // A system that does not tell its memory reports 0.
    let machine = if machine == 0 { u64::MAX } else { machine - machine / 16 };
    // Stacks, libraries and the allocator's arenas take far more addresses than memory.
    let addresses = address_limit().map(|limit| limit.saturating_sub(mapped_bytes(&mut system)) / 2);
    addresses.map_or(machine, |addresses| addresses.min(machine))
}

#[cfg(unix)]
fn address_limit() -> Option<u64> {
    rlimit::Resource::AS.get_soft().ok().filter(|&limit| limit != rlimit::INFINITY)
}

#[cfg(not(unix))]
fn address_limit() -> Option<u64> {
    None
}

fn mapped_bytes(system: &mut System) -> u64 {
    let Ok(own) = sysinfo::get_current_pid() else { return 0 };
    let memory = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory);
    system.process(own).map_or(0, sysinfo::Process::virtual_memory)
}
