//! Rotations, attention, and the cache of keys and values.

use std::ops::Range;

use half::f16;
use redpoll_core::{
    DType,
    backend::{Attention, Backend, PagedShape, Segment, SlotShape},
    blocks::dequantize,
};
use redpoll_cpu::{Cpu, State};
use redpoll_testkit::Rng;

use crate::{
    rig::{Expected, Rig, Table, dot, output, within},
    steps::{in_steps, sequences},
};

/// Of two. The other must stay empty.
const LAYER: usize = 1;

#[test]
fn rotations_follow_each_segments_positions() {
    let (frequencies, places) = ([1.0, 0.31, 1e-2, 1e-5, 0.0], [(0, 0..3), (131_070, 3..5), (63, 5..6)]);
    let mut expected = Vec::new();
    for position in [0.0f32, 1.0, 2.0, 131_070.0, 131_071.0, 63.0] {
        // Models are trained with the angle in f32.
        let angles = frequencies.map(|frequency| f64::from(position * frequency));
        expected
            .extend([f64::cos, f64::sin].into_iter().flat_map(|wave| angles.map(|angle| 1.25 * wave(angle))));
    }
    Rig::new().check("rotations", &within(2e-7, &expected), |_| {
        let mut states = vec![State::new(&[]).unwrap(); 3];
        let segments: Vec<_> = (states.iter_mut().zip(places.clone()))
            .map(|(state, (position, rows))| Segment { state, position, rows })
            .collect();
        output(|out| redpoll_cpu::rotations(&segments, &frequencies, 1.25, out))
    });
}

/// Turns each head of `row` by `rotations`: forwards if `sign` is 1, and back if it is −1.
fn rotate(row: &[f64], size: usize, rotations: &[f64], sign: f64) -> Vec<f64> {
    let (half, mut turned) = (rotations.len() / 2, row.to_vec());
    for head in turned.chunks_mut(size) {
        for i in 0..half {
            let (x, y, cos, sin) = (head[i], head[half + i], rotations[i], sign * rotations[half + i]);
            (head[i], head[half + i]) = (x * cos - y * sin, y * cos + x * sin);
        }
    }
    turned
}

/// The inputs of one layer's attention, for several sequences.
struct Case {
    shape: PagedShape,
    scale: f32,
    lens: Vec<usize>,
    query: Table,
    key: Table,
    value: Table,
    rotations: Table,
}

impl Case {
    fn new(
        rng: &mut Rng,
        (head_size, heads, group): (usize, usize, usize),
        exact: bool,
        lens: &[usize],
    ) -> Self {
        let (rows, width) = (lens.iter().sum(), heads * head_size);
        let mut rotations = Table { width: head_size, values: Vec::new() };
        let mut key = Table { width, values: Vec::new() };
        for row in 0..rows {
            // Points of the unit circle from their half-angle tangents, which needs no math library.
            let tangents = rng.uniforms(head_size / 2, -3.0, 3.0);
            rotations.values.extend(tangents.iter().map(|t| (1.0 - t * t) / (1.0 + t * t)));
            rotations.values.extend(tangents.iter().map(|t| 2.0 * t / (1.0 + t * t)));
            // Once rotated, a key is near an f16 and far from a tie, so it can round only one way.
            let rotated: Vec<_> = (0..width).map(|_| f16::from_f32(rng.normal()).to_f64() * 1.0001).collect();
            key.values
                .extend(rotate(&rotated, head_size, &rotations.row(row), -1.0).iter().map(|&key| key as f32));
        }
        let (query, value) =
            (Table::uniform(rng, rows, group * width, -3.0, 3.0), Table::normal(rng, rows, width));
        let shape = PagedShape { heads, head_size, exact, window: None };
        Self {
            shape,
            scale: 1.0 / (head_size as f32).sqrt(),
            lens: lens.to_vec(),
            query,
            key,
            value,
            rotations,
        }
    }

    fn blank(&self) -> State {
        State::new(&[SlotShape::Paged(self.shape); 2]).unwrap()
    }

    /// The first of `len` tokens that a state must still have.
    fn first_kept(&self, len: usize) -> usize {
        self.shape.window.map_or(0, |window| len.saturating_sub(window - 1))
    }

    fn cached(&self, row: Vec<f64>) -> Vec<f64> {
        let round = |x: f64| f16::from_f32(x.clamp(-65504.0, 65504.0) as f32).to_f64();
        if self.shape.exact { row } else { row.into_iter().map(round).collect() }
    }

    /// The outputs, and then each sequence's cache in its portable form.
    fn expected(&self, tolerance: f64) -> Vec<Expected> {
        let (size, group) = (self.shape.head_size, self.query.width / self.key.width);
        let rotated = |table: &Table, row| rotate(&table.row(row), size, &self.rotations.row(row), 1.0);
        let (mut outputs, mut caches) = (Vec::new(), Vec::new());
        for rows in sequences(&self.lens) {
            let mut past = Vec::new();
            for row in rows.clone() {
                let (key, value) = (self.cached(rotated(&self.key, row)), self.cached(self.value.row(row)));
                if row - rows.start >= self.first_kept(rows.len()) {
                    caches.extend([&vec![0.0; LAYER * 2 * key.len()][..], &key, &value].concat());
                }
                past.push((key, value));
                if self.shape.window.is_some_and(|window| past.len() > window) {
                    past.remove(0);
                }
                for (head, query) in rotated(&self.query, row).chunks(size).enumerate() {
                    let channels = head / group * size..(head / group + 1) * size;
                    let score = |key: &[f64]| dot(query, &key[channels.clone()]) * f64::from(self.scale);
                    let weights: Vec<_> = past.iter().map(|(key, _)| score(key).exp()).collect();
                    let (total, mut mixed) = (weights.iter().sum::<f64>(), vec![0.0; size]);
                    for (weight, (_, value)) in weights.iter().zip(&past) {
                        mixed
                            .iter_mut()
                            .zip(&value[channels.clone()])
                            .for_each(|(sum, value)| *sum += weight * value);
                    }
                    outputs.extend(mixed.iter().map(|sum| sum / total));
                }
            }
        }
        [within(tolerance, &outputs), within(1e-6, &caches)].concat()
    }

    fn attend(&self, cpu: &mut Cpu, segments: &mut [Segment<'_, Cpu>], rows: &[usize]) -> Vec<f32> {
        let [query, key, value, rotations] =
            &[&self.query, &self.key, &self.value, &self.rotations].map(|table| table.pick(rows));
        let op = Attention { layer: LAYER, query, key, value, rotations: Some(rotations), scale: self.scale };
        output(|out| cpu.attention(segments, op, out))
    }

    /// Has `state` read `rows` of the only sequence.
    fn read(&self, cpu: &mut Cpu, state: &mut State, rows: Range<usize>) -> Vec<f32> {
        let segments = &mut [Segment { state, position: rows.start, rows: 0..rows.len() }];
        cpu.begin(segments).unwrap();
        self.attend(cpu, segments, &rows.collect::<Vec<_>>())
    }

    fn portable(&self, state: &State, positions: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0xff; 2 * positions.len() * self.shape.token_bytes()];
        state.export_tokens(&[0, 1], positions.start, &mut bytes);
        bytes
    }

    fn contents(&self, state: &State, len: usize) -> Vec<f32> {
        let bytes = self.portable(state, self.first_kept(len)..len);
        let dtype = if self.shape.exact { DType::F32 } else { DType::F16 };
        let mut values = vec![0.0; bytes.len() / dtype.block_bytes()];
        dequantize(dtype, &bytes, &mut values);
        values
    }

    fn check(&self, rig: &mut Rig, tolerance: f64) {
        let states = vec![self.blank(); self.lens.len()];
        rig.check(
            format_args!("{:?} for {:?} tokens", self.shape, self.lens),
            &self.expected(tolerance),
            |cpu| {
                let contents = |state: &State, len| self.contents(state, len);
                in_steps(
                    cpu,
                    (&states, &self.lens),
                    |cpu, segments, rows| self.attend(cpu, segments, rows),
                    contents,
                )
            },
        );
    }
}

#[test]
fn every_head_size_and_group_across_page_edges() {
    let (mut rig, mut rng) = (Rig::new(), Rng::new(1));
    // The head size, the key heads and the queries of each. A page has 64 tokens.
    let cases: [(_, &[usize]); 8] = [
        ((2, 1, 1), &[1, 63, 64, 65, 129]),
        ((6, 2, 3), &[31, 33]),
        ((16, 1, 50), &[3]),
        ((34, 2, 1), &[66]),
        ((64, 2, 3), &[32, 2]),
        ((80, 1, 1), &[65]),
        ((128, 1, 4), &[13]),
        ((256, 1, 1), &[65]),
    ];
    for (sizes, lens) in cases {
        for exact in [false, true] {
            Case::new(&mut rng, sizes, exact, lens).check(&mut rig, 5e-6);
        }
    }
}

#[test]
fn threads_divide_the_queries() {
    Case::new(&mut Rng::new(2), (8, 2, 3), false, &[40, 1, 5]).check(&mut Rig::threaded(), 5e-6);
}

#[test]
fn scores_far_outside_the_exponentials_range() {
    let mut case = Case::new(&mut Rng::new(3), (16, 1, 1), true, &[130]);
    case.query.values.iter_mut().for_each(|query| *query *= 40.0);
    // Scores reach 300, and their last bits are errors in exponents.
    case.check(&mut Rig::new(), 40.0 * 5e-6);
}

#[test]
fn values_beyond_f16_saturate_and_do_not_reach_earlier_tokens() {
    let mut case = Case::new(&mut Rng::new(4), (4, 1, 1), false, &[6]);
    case.value.values[5 * 4..].copy_from_slice(&[1e6, -1e30, 65520.0, -70000.0]);
    case.check(&mut Rig::new(), 5e-6);
}

#[test]
fn forks_rewinds_and_imports_leave_no_trace() {
    let (mut rig, mut rng) = (Rig::new(), Rng::new(5));
    for (fork_at, exact) in [(0, false), (40, true), (64, false), (65, false)] {
        let [case, mut other] = [(); 2].map(|()| Case::new(&mut rng, (6, 2, 1), exact, &[70]));
        other.key.values.iter_mut().for_each(|key| *key *= 1e4);
        rig.check(format_args!("a fork at {fork_at}"), &case.expected(5e-6), |cpu| {
            let mut state = case.blank();
            let mut outputs = case.read(cpu, &mut state, 0..67);
            let mut fork = state.clone();
            other.read(cpu, &mut fork, fork_at..70);
            outputs.extend(case.read(cpu, &mut state, 67..68));

            // The fork takes the original's tokens back, and keeps stale ones after them in its page.
            fork.import_tokens(&[0, 1], fork_at, &case.portable(&state, fork_at..68)).unwrap();
            fork.truncate(68);
            outputs.extend(case.read(cpu, &mut fork, 68..69));
            outputs.extend(case.read(cpu, &mut fork, 69..70));
            [outputs, case.contents(&fork, 70)].concat()
        });
    }
}

#[test]
fn a_window_hides_older_tokens_wherever_it_ends_in_a_page() {
    let (mut rig, mut rng) = (Rig::threaded(), Rng::new(6));
    for window in [1, 2, 31, 33, 64, 65, 100] {
        let mut case = Case::new(&mut rng, (6, 1, 2), window % 2 == 0, &[200, 5]);
        case.shape.window = Some(window);
        case.check(&mut rig, 5e-6);
    }
}

#[test]
fn a_window_frees_its_pages_and_can_undo_its_last_step() {
    let mut case = Case::new(&mut Rng::new(7), (2, 1, 1), false, &[1000]);
    case.shape.window = Some(70);
    let most = State::most_bytes(&[SlotShape::Paged(case.shape); 2], 1000, 50);
    assert_eq!(most, State::most_bytes(&[SlotShape::Paged(case.shape); 2], 3 * 64, 50));
    Rig::new().check("a window", &case.expected(5e-6)[..2000], |cpu| {
        let (mut state, mut outputs) = (case.blank(), Vec::new());
        for start in (0..1000).step_by(25) {
            case.read(cpu, &mut state, start..1000.min(start + 50));
            assert!(state.bytes() <= most && state.earliest(start + 50) <= start);
            state.truncate(start);
            outputs.extend(case.read(cpu, &mut state, start..start + 25));
        }
        assert!(state.earliest(1000) > 900);
        outputs
    });
}

#[test]
fn rotations_may_turn_only_the_first_channels() {
    let (mut rig, mut rng) = (Rig::new(), Rng::new(8));
    for (size, turned) in [(8, 2), (40, 20), (256, 64)] {
        let rotations = Case::new(&mut rng, (turned, 1, 1), true, &[9]).rotations;
        Case { rotations, scale: 0.05, ..Case::new(&mut rng, (size, 2, 2), true, &[9]) }
            .check(&mut rig, 5e-6);
    }
}
