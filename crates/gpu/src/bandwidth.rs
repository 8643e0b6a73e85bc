//! Measures how fast a device reads its memory, which is the ceiling for decoding.

use std::time::Instant;

use crate::{
    Device, Result,
    kernel::{Access, Kernel},
    recorder::Recorder,
    storage::Storage,
};

/// What a workgroup of `stream.wgsl` reads.
const GROUP_BYTES: usize = 64 << 10;
const ROUNDS: usize = 3;

impl Device {
    /// Bytes a second that a kernel which only reads gets from the device's memory.
    ///
    /// It reads 1 GiB, far more than any card's cache, or as much as fits.
    pub fn measure_bandwidth(&self) -> Result<f64> {
        let (most, passes) = if self.info().is_software { (32 << 20, 1) } else { (1 << 30, 16) };
        let mut groups = self.0.largest_buffer.min(most) / GROUP_BYTES;
        let memory = loop {
            match Storage::new(self, Access::Write, groups * GROUP_BYTES) {
                Err(error) if error.out_of_memory && groups > 1 => groups /= 2,
                result => break result?,
            }
        };
        let mut recorder = Recorder::new(self);
        let mut seconds = |kernel, passes| {
            (0..passes).for_each(|_| recorder.dispatch(kernel, &[], Some(&memory), [groups, 1, 1]));
            let start = Instant::now();
            recorder.run(None).map(|()| start.elapsed().as_secs_f64())
        };
        seconds(Kernel::Fill, 1)?;
        let best = (0..ROUNDS)
            .try_fold(f64::MAX, |best, _| seconds(Kernel::Stream, passes).map(|time| best.min(time)))?;
        Ok((passes * groups * GROUP_BYTES) as f64 / best)
    }
}
