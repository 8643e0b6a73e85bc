//! Measures what the machine can do at best, and what a back end does with it.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use redpoll_core::backend::BackendError;

use crate::{
    Cpu,
    isa::{Floats, LANES, Simd, prefetch},
    memory::{Arena, Line, try_lines},
};

/// Far more than any cache.
const STREAM_LINES: usize = (1 << 30) / Line::BYTES;
const TRIES: usize = 3;

/// The hardware's limits on a back end's threads.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Bytes read a second: the best of plain, prefetched and huge-page reads over 1 GiB, with each
    /// thread on one stream or on several.
    pub bandwidth: f64,
    /// Multiply-adds of bytes a second, on values in registers.
    pub int_rate: f64,
    /// Multiply-adds of `f32` a second, on values in registers.
    pub float_rate: f64,
}

impl Limits {
    /// Takes a few seconds, and 1 GiB.
    pub fn measure(cpu: &mut Cpu) -> Result<Self, BackendError> {
        let small_pages = bandwidth(cpu, &mut try_lines(STREAM_LINES)?);
        let huge_pages = bandwidth(cpu, &mut Arena::default().take(STREAM_LINES)?);
        let (isa, tasks) = (cpu.isa, 16 * cpu.pool.threads());
        let operations = (tasks * ROUNDS * CHAINS * LANES) as f64;
        let int_rate =
            best_rate(4.0 * operations, || cpu.pool.run(tasks, |_| dispatch_dot!(isa, |s| int_chains(s))));
        let float_rate =
            best_rate(operations, || cpu.pool.run(tasks, |_| dispatch!(isa, |s| float_chains(s))));
        Ok(Self { bandwidth: small_pages.max(huge_pages), int_rate, float_rate })
    }
}

/// What a back end counted since [`Tally::start`].
#[derive(Clone, Copy, Debug)]
pub struct Tally {
    /// Time in jobs that threads shared. The rest is serial, and no more cores would shorten it.
    pub shared_time: Duration,
    /// The share of exact zeros in RWKV's feed-forward layers, if any ran.
    pub zero_share: Option<f64>,
}

impl Tally {
    /// Starts counting, which slows the back end slightly.
    pub fn start(cpu: &mut Cpu) {
        (cpu.pool.shared_time, cpu.zeros) = (Some(Duration::ZERO), Some([0; 2]));
    }

    /// Stops counting.
    pub fn finish(cpu: &mut Cpu) -> Self {
        let [zeros, all] = cpu.zeros.take().unwrap_or_default();
        Self {
            shared_time: cpu.pool.shared_time.take().unwrap_or_default(),
            zero_share: (all != 0).then(|| zeros as f64 / all as f64),
        }
    }
}

fn best_rate(amount: f64, mut work: impl FnMut()) -> f64 {
    let rates = (0..TRIES).map(|_| {
        let start = Instant::now();
        work();
        amount / start.elapsed().as_secs_f64()
    });
    rates.fold(0.0, f64::max)
}

fn bandwidth(cpu: &mut Cpu, lines: &mut [Line]) -> f64 {
    // Pages that were never written would all be the system's one page of zeros.
    lines.fill(Line([1; 64]));
    let rates = [
        [0, 16, 64].map(|ahead| stream_rate::<1>(cpu, lines, ahead)),
        [0, 8, 16].map(|ahead| stream_rate::<4>(cpu, lines, ahead)),
        [0, 4, 8].map(|ahead| stream_rate::<8>(cpu, lines, ahead)),
    ];
    rates.into_iter().flatten().fold(0.0, f64::max)
}

fn stream_rate<const STREAMS: usize>(cpu: &mut Cpu, lines: &[Line], ahead: usize) -> f64 {
    // An odd length keeps the streams out of each other's cache sets.
    let (isa, stride) = (cpu.isa, (lines.len() / STREAMS - 1) | 1);
    best_rate((STREAMS * stride * Line::BYTES) as f64, || {
        cpu.pool.run_ranges(stride, 1 << 14, |range| {
            let streams = std::array::from_fn(|stream| &lines[stream * stride..][range.clone()]);
            dispatch!(isa, |s| read::<_, STREAMS>(s, streams, ahead));
        });
    })
}

/// Reads streams of one length, a line of each in turn.
#[inline(always)]
fn read<S: Simd, const STREAMS: usize>(s: S, streams: [&[Line]; STREAMS], ahead: usize) {
    let mut bits = s.splat_int(0);
    for index in 0..streams[0].len() {
        for stream in streams {
            let line = &stream[index];
            if ahead != 0 {
                prefetch(std::ptr::from_ref(line).wrapping_add(ahead));
            }
            bits = s.or(bits, s.load_bytes(&line.0));
        }
    }
    black_box(s.to_bytes(bits));
}

const ROUNDS: usize = 1 << 16;
/// Independent sums, to cover the latency of one. Each pass has half of them where registers are few.
const CHAINS: usize = 12;

#[inline(always)]
fn int_chains<S: Simd>(s: S) {
    let chains = if S::TILES.roomy { CHAINS } else { CHAINS / 2 };
    let (codes, mut sums) = (s.splat_int(black_box(1)), [s.splat_int(0); CHAINS]);
    for sum in &mut sums {
        *sum = s.splat_int(black_box(1));
    }
    for _ in 0..ROUNDS * CHAINS / chains {
        for sum in &mut sums[..chains] {
            // Feeding the sum back in keeps the product from being hoisted out of the loop.
            *sum = s.dot(*sum, codes, *sum);
        }
    }
    for sum in sums {
        black_box(s.to_bytes(sum));
    }
}

#[inline(always)]
fn float_chains<S: Simd>(s: S) {
    let chains = if S::TILES.roomy { CHAINS } else { CHAINS / 2 };
    let (half, mut sums) = (s.splat(black_box(0.5)), [s.zero(); CHAINS]);
    for sum in &mut sums {
        *sum = s.splat(black_box(1.0));
    }
    for _ in 0..ROUNDS * CHAINS / chains {
        for sum in &mut sums[..chains] {
            *sum = sum.mul_add(half, half);
        }
    }
    for sum in sums {
        black_box(sum.to_array());
    }
}
