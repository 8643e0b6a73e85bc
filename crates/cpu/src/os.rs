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

/// Tells a process from the children that it forks, which inherit none of its threads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        Self(std::process::id())
    }
}
