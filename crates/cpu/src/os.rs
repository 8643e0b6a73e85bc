//! Everything that this crate asks of the operating system.

use std::{io, thread};

use memmap2::MmapMut;

/// The size and alignment of a huge page on x86-64, and on ARM with 4 KiB pages.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// The physical cores that this process may use, within its affinity mask and CPU quota.
pub fn default_threads() -> usize {
    parallelism().min(num_cpus::get_physical()).max(1)
}

/// The most threads of this process that can run at once.
pub(crate) fn parallelism() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Maps zeroed memory, on huge pages where the system offers them: decoding streams through all
/// the weights for every token, and small pages cost it a TLB miss every 4 KiB.
pub(crate) fn map_for_streaming(bytes: usize) -> io::Result<MmapMut> {
    let map = MmapMut::map_anon(bytes)?;
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage); // Without them it is only slower.
    Ok(map)
}

/// Asks Linux, once, to let this process use AMX. That makes its signal frames larger, so it is asked
/// only when there is a use for it.
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub(crate) fn permit_tiles() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    static IS_PERMITTED: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    // SAFETY: the call takes two numbers, and touches no memory.
    let ask = || unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) };
    *IS_PERMITTED.get_or_init(|| ask() == 0)
}

/// Tells a process from the children that it forks, which inherit none of its threads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        Self(std::process::id())
    }
}
