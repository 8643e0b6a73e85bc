//! Runs one piece of code on both back ends, and compares what comes back.

use std::{env, fmt::Display, ops::Range, sync::OnceLock};

use redpoll_core::backend::{Backend, Norm, Segment, SlotShape};
use redpoll_cpu::{Cpu, Isa};
use redpoll_gpu::{Device, DeviceOptions, Gpu, adapters};
use redpoll_testkit::{Rng, skip};

/// The name of the adapter under test, or `None` after a skip.
pub fn adapter() -> Option<String> {
    let wanted = env::var("REDPOLL_GPU").unwrap_or_default().to_lowercase();
    let found = adapters().into_iter().find(|info| match wanted.as_str() {
        "software" => info.is_software,
        name => info.name.to_lowercase().contains(name),
    });
    if found.is_none() {
        skip("there is no GPU, and no software Vulkan driver such as Mesa's");
    }
    found.map(|info| info.name)
}

pub fn private(options: DeviceOptions) -> Option<Device> {
    Device::open_private(Some(&adapter()?), true, options).unwrap()
}

/// A device with subgroups, where the adapter has them, and packed dot products; or one with neither.
/// A software device compiles one kernel at a time, so a test that needs many opens its own.
pub fn with_features(on: bool) -> Option<Device> {
    private(DeviceOptions { subgroups: Some(on), packed_dots: Some(on), ..Default::default() })
}

/// Whether to take every combination of weight type, kernel and fallback.
pub fn is_exhaustive() -> bool {
    env::var("REDPOLL_TEST_GPU").as_deref() == Ok("all")
        || one_device().iter().any(|device| !device.info().is_software)
}

/// A device with the features and one without, which tests share. After a skip there are none.
pub fn devices() -> &'static [Device] {
    static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();
    adapter().map_or(&[], |_| {
        DEVICES.get_or_init(|| [true, false].into_iter().filter_map(with_features).collect())
    })
}

/// The first of [`devices`], for what does not depend on their difference.
pub fn one_device() -> &'static [Device] {
    devices().get(..1).unwrap_or_default()
}

pub fn cpu() -> Cpu {
    Cpu::new(Isa::best(), 1)
}

/// Evaluates `$values` with `$backend` as the CPU and as a GPU on each of `$devices`, and compares them.
macro_rules! agree {
    ($devices:expr, $case:expr, $tolerance:expr, |$backend:ident| $values:expr) => {{
        let $backend = &mut $crate::rig::cpu();
        let expected: Vec<f32> = $values;
        for (index, device) in $devices.iter().enumerate() {
            let $backend = &mut redpoll_gpu::Gpu::new(device);
            $crate::rig::assert_close(
                format!("{} on device {index}", $case),
                $tolerance,
                &expected,
                &$values,
            );
        }
    }};
}

/// Each value may miss by `tolerance` times its own size, or the median size if that is larger.
#[track_caller]
pub fn assert_close(case: impl Display, tolerance: f32, expected: &[f32], actual: &[f32]) {
    assert_eq!(expected.len(), actual.len(), "{case}");
    let mut sizes: Vec<_> = expected.iter().map(|value| value.abs()).filter(|&size| size > 0.0).collect();
    let middle = sizes.len() / 2;
    let typical = *sizes.select_nth_unstable_by(middle, f32::total_cmp).1;
    for (at, (expected, actual)) in expected.iter().zip(actual).enumerate() {
        let slack = tolerance * expected.abs().max(typical);
        assert!(
            (actual - expected).abs() <= slack,
            "{case}: value {at} is {actual:e}, not {expected:e} ± {slack:.1e}"
        );
    }
}

/// What the tests do with a back end, beyond its operators.
pub trait Subject: Backend {
    fn state(&self, shape: SlotShape) -> Self::State;
    fn import_flat(state: &mut Self::State, flat: &[f32]);
    fn export_flat(state: &Self::State, flat: &mut [f32]);
    fn import_tokens(state: &mut Self::State, layer: usize, first: usize, bytes: &[u8]);
    fn export_tokens(state: &Self::State, layer: usize, first: usize, bytes: &mut [u8]);

    /// A buffer of `values`. NaN lies around them, to show any read of what was never written.
    fn buffer(&mut self, width: usize, values: &[f32]) -> Self::Buffer {
        let mut buffer = self.used_buffer();
        self.write(values, width, &mut buffer);
        buffer
    }

    /// A buffer that has held other things, as a step's buffers have.
    fn used_buffer(&mut self) -> Self::Buffer {
        let mut buffer = Self::Buffer::default();
        self.write(&[f32::NAN; 600], 4, &mut buffer);
        buffer
    }

    fn normals(&mut self, rng: &mut Rng, rows: usize, width: usize) -> Self::Buffer {
        self.buffer(width, &rng.normals(rows * width, 1.0))
    }

    fn uniforms(&mut self, rng: &mut Rng, len: usize, range: Range<f32>) -> Self::Vector {
        self.vector(&rng.uniforms(len, range.start, range.end)).unwrap()
    }

    fn random_norm(&mut self, rng: &mut Rng, width: usize, biased: bool) -> Norm<Self> {
        let (weight, bias) = (self.uniforms(rng, width, 0.5..1.5), self.uniforms(rng, width, -1.0..1.0));
        // The epsilon is large enough that leaving it out shows.
        Norm { weight, bias: biased.then_some(bias), eps: 64e-5 }
    }

    fn values(&mut self, buffer: &Self::Buffer, len: usize) -> Vec<f32> {
        let mut values = vec![f32::NAN; len];
        self.read(buffer, &mut values).unwrap();
        values
    }
}

/// States have this many layers, of which a GPU holds all but the first.
pub const LAYERS: usize = 3;
pub const FIRST_LAYER: usize = 1;

impl Subject for Cpu {
    fn state(&self, shape: SlotShape) -> Self::State {
        redpoll_cpu::State::new(&[shape; LAYERS]).unwrap()
    }

    fn import_flat(state: &mut Self::State, flat: &[f32]) {
        state.import_flat(FIRST_LAYER..LAYERS, flat, None).unwrap();
    }

    fn export_flat(state: &Self::State, flat: &mut [f32]) {
        state.export_flat(FIRST_LAYER..LAYERS, flat, None);
    }

    fn import_tokens(state: &mut Self::State, layer: usize, first: usize, bytes: &[u8]) {
        state.import_tokens(&[layer], first, bytes).unwrap();
    }

    fn export_tokens(state: &Self::State, layer: usize, first: usize, bytes: &mut [u8]) {
        state.export_tokens(&[layer], first, bytes);
    }
}

impl Subject for Gpu {
    fn state(&self, shape: SlotShape) -> Self::State {
        redpoll_gpu::State::new(self.device(), &[shape; LAYERS], FIRST_LAYER).unwrap()
    }

    fn import_flat(state: &mut Self::State, flat: &[f32]) {
        state.import_flat(flat).unwrap();
    }

    fn export_flat(state: &Self::State, flat: &mut [f32]) {
        state.export_flat(flat).unwrap();
    }

    fn import_tokens(state: &mut Self::State, layer: usize, first: usize, bytes: &[u8]) {
        state.import_tokens(layer, first, bytes).unwrap();
    }

    fn export_tokens(state: &Self::State, layer: usize, first: usize, bytes: &mut [u8]) {
        state.export_tokens(layer, first, bytes).unwrap();
    }
}

/// Begins a step in which each state reads the tokens at some positions, which may be none.
/// Returns its segments and the number of its rows.
pub fn begin<'a, B: Backend>(
    backend: &mut B,
    states: &'a mut [B::State],
    positions: &[Range<usize>],
) -> (Vec<Segment<'a, B>>, usize) {
    let (mut segments, mut rows) = (Vec::new(), 0);
    for (state, positions) in states.iter_mut().zip(positions).filter(|(_, positions)| !positions.is_empty())
    {
        segments.push(Segment { state, position: positions.start, rows: rows..rows + positions.len() });
        rows += positions.len();
    }
    backend.begin(&mut segments).unwrap();
    (segments, rows)
}
