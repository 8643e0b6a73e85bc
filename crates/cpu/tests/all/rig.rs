//! Runs a case on each instruction set, and judges what comes back.

use std::{env, fmt::Display};

use redpoll_core::backend::Norm;
use redpoll_cpu::{Buffer, Cpu, Isa};
use redpoll_testkit::Rng;

/// A right result, and how far from it an `f32` computation may be.
#[derive(Clone, Copy, Debug)]
pub struct Expected {
    pub value: f64,
    pub slack: f64,
}

pub fn exactly(values: &[f32]) -> Vec<Expected> {
    values.iter().map(|&value| Expected { value: value.into(), slack: 0.0 }).collect()
}

/// For results of a size near 1: the tolerance is absolute below that, and relative above.
pub fn within(tolerance: f64, values: &[f64]) -> Vec<Expected> {
    values.iter().map(|&value| Expected { value, slack: tolerance * value.abs().max(1.0) }).collect()
}

pub fn assert_same_bits(case: impl Display, expected: &[f32], actual: &[f32]) {
    assert_eq!(expected.len(), actual.len(), "{case}");
    if let Some(at) = (0..actual.len()).find(|&at| expected[at].to_bits() != actual[at].to_bits()) {
        panic!("{case}: value {at} is {:e}, not the same bits as {:e}", actual[at], expected[at]);
    }
}

fn is_vector(isa: Isa) -> bool {
    isa.name() != "portable"
}

fn chosen_isas() -> Vec<Isa> {
    let available = Isa::available();
    let Some(names) = env::var("REDPOLL_TEST_ISA").ok().filter(|names| !names.is_empty()) else {
        return available;
    };
    let named = |name: &str| {
        let has: Vec<_> = available.iter().map(|isa| isa.name()).collect();
        Isa::named(name.trim())
            .unwrap_or_else(|| panic!("REDPOLL_TEST_ISA names {name:?}, but the CPU has {has:?}"))
    };
    let mut isas: Vec<_> = names.split(',').map(named).collect();
    // Alone, a vector set would agree with itself. The CPU's plainest one stands beside it.
    if isas.iter().filter(|&&isa| is_vector(isa)).count() == 1 {
        let plainest = available.into_iter().find(|&isa| is_vector(isa));
        isas.extend(plainest.filter(|isa| !isas.contains(isa)));
    }
    isas
}

/// A back end for each instruction set under test.
pub struct Rig(Vec<(Isa, Cpu)>);

impl Rig {
    pub fn new() -> Self {
        Self(chosen_isas().into_iter().map(|isa| (isa, Cpu::new(isa, 1))).collect())
    }

    /// Also runs each set on three threads, which must change no bit.
    pub fn threaded() -> Self {
        Self(
            chosen_isas()
                .into_iter()
                .flat_map(|isa| [1, 3].map(|threads| (isa, Cpu::new(isa, threads))))
                .collect(),
        )
    }

    /// Checks what `run` gives on each back end, and that the vector sets agree bit for bit.
    pub fn check(&mut self, case: impl Display, expected: &[Expected], run: impl Fn(&mut Cpu) -> Vec<f32>) {
        assert!(!expected.is_empty(), "{case}");
        // The first result of the portable set, and of the vector sets.
        let mut firsts: [Option<(Isa, Vec<f32>)>; 2] = [None, None];
        for (isa, cpu) in &mut self.0 {
            let (actual, case) = (run(cpu), format!("{case} on {isa} with {} threads", cpu.threads()));
            assert_eq!(actual.len(), expected.len(), "{case}");
            for (at, (&actual, &Expected { value, slack })) in actual.iter().zip(expected).enumerate() {
                // Equality admits an overflow where the right value is too large for `f32`.
                let right = actual == value as f32 || (f64::from(actual) - value).abs() <= slack;
                assert!(right, "{case}: value {at} is {actual:e}, not {value:e} ± {slack:.1e}");
            }
            match &mut firsts[usize::from(is_vector(*isa))] {
                Some((other, first)) => {
                    assert_same_bits(format_args!("{case}, against {other}"), first, &actual)
                }
                first => *first = Some((*isa, actual)),
            }
        }
    }
}

/// Rows of test data, which references read in `f64` and operators as a [`Buffer`].
#[derive(Clone)]
pub struct Table {
    pub width: usize,
    pub values: Vec<f32>,
}

impl Table {
    pub fn normal(rng: &mut Rng, rows: usize, width: usize) -> Self {
        Self { width, values: rng.normals(rows * width, 1.0) }
    }

    pub fn uniform(rng: &mut Rng, rows: usize, width: usize, low: f32, high: f32) -> Self {
        Self { width, values: rng.uniforms(rows * width, low, high) }
    }

    pub fn rows(&self) -> usize {
        self.values.len() / self.width
    }

    pub fn row(&self, row: usize) -> Vec<f64> {
        widen(&self.values[row * self.width..][..self.width])
    }

    pub fn at(&self, row: usize, column: usize) -> f64 {
        self.values[row * self.width + column].into()
    }

    pub fn buffer(&self) -> Buffer {
        Buffer::new(self.width, &self.values)
    }

    /// A buffer of some of the rows.
    pub fn pick(&self, rows: &[usize]) -> Buffer {
        let parts: Vec<_> = rows.iter().map(|row| &self.values[row * self.width..][..self.width]).collect();
        Buffer::new(self.width, &parts.concat())
    }
}

pub fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// What `write` leaves in a buffer that held other things before, as a step's buffers do.
pub fn output(write: impl FnOnce(&mut Buffer)) -> Vec<f32> {
    let mut buffer = used_buffer();
    write(&mut buffer);
    buffer.values().to_vec()
}

pub fn used_buffer() -> Buffer {
    Buffer::new(3, &[f32::NAN; 600])
}

/// A norm's weights, and its reference.
pub struct PlainNorm {
    weight: Table,
    bias: Option<Table>,
}

impl PlainNorm {
    /// Large enough that leaving it out shows.
    const EPS: f32 = 64e-5;

    pub fn new(rng: &mut Rng, width: usize, biased: bool) -> Self {
        Self {
            weight: Table::uniform(rng, 1, width, 0.5, 1.5),
            bias: biased.then(|| Table::normal(rng, 1, width)),
        }
    }

    pub fn norm(&self) -> Norm<Cpu> {
        Norm { weight: self.weight.buffer(), bias: self.bias.as_ref().map(Table::buffer), eps: Self::EPS }
    }

    /// The norm of `x`, which is the channels from `first` on.
    pub fn of(&self, x: &[f64], first: usize) -> Vec<f64> {
        let len = x.len() as f64;
        let mean = if self.bias.is_some() { x.iter().sum::<f64>() / len } else { 0.0 };
        let size = (x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / len + f64::from(Self::EPS)).sqrt();
        let bias = |channel| self.bias.as_ref().map_or(0.0, |bias| bias.at(0, channel));
        x.iter()
            .zip(first..)
            .map(|(x, channel)| (x - mean) / size * self.weight.at(0, channel) + bias(channel))
            .collect()
    }
}
