//! RWKV's state: the token shift, the three recurrences, and the flat form that they are checked through.

use std::array;

use redpoll_core::backend::{
    Backend, Decay, FixedShape, Memory, Shifted, SlotShape, Sublayer, Wkv4, Wkv6, Wkv7,
};
use redpoll_cpu::{Pool, State};
use redpoll_testkit::Rng;

use crate::{
    rig::{PlainNorm, Rig, Table, assert_same_bits, dot, output, used_buffer, widen, within},
    steps::{in_steps, sequences},
};

const LENS: [usize; 3] = [5, 1, 2];
const ROWS: usize = 8;
/// Of two. The other must not change.
pub const LAYER: usize = 1;
/// The number of heads, and their size.
const HEADS: [(usize, usize); 5] = [(3, 1), (3, 7), (2, 16), (2, 64), (1, 80)];

fn shape(memory: Memory, (heads, size): (usize, usize)) -> FixedShape {
    FixedShape::rwkv(heads * size, heads, memory)
}

fn blank(shape: FixedShape) -> State {
    State::new(&[SlotShape::Fixed(shape); 2]).unwrap()
}

fn export(state: &State, pool: Option<&mut Pool>) -> Vec<f32> {
    let mut flat = vec![f32::NAN; state.flat_len(0..2)];
    state.export_flat(0..2, &mut flat, pool);
    flat
}

pub fn flat_of(state: &State, _len: usize) -> Vec<f32> {
    export(state, None)
}

/// A state with random contents for each sequence, and the same in flat form for the reference.
pub fn random_states(rng: &mut Rng, shape: FixedShape) -> ([State; 3], [Vec<f64>; 3]) {
    let flats: [_; 3] = array::from_fn(|_| rng.normals(2 * shape.flat_len(), 1.0));
    let import = |flat: &Vec<f32>| {
        let mut state = blank(shape);
        state.import_flat(0..2, flat, None).unwrap();
        state
    };
    (flats.each_ref().map(import), flats.map(|flat| widen(&flat)))
}

/// Has `token(row, first channel, memory)` advance each head, and returns the outputs and then the states.
fn by_heads(
    shape: FixedShape,
    mut flats: [Vec<f64>; 3],
    token: impl Fn(usize, usize, &mut [f64]) -> Vec<f64>,
) -> Vec<f64> {
    let (size, mut results) = (shape.values, Vec::new());
    for (flat, rows) in flats.iter_mut().zip(sequences(&LENS)) {
        let memories = &mut flat[LAYER * shape.flat_len() + 2 * shape.width..];
        for row in rows {
            for (head, memory) in memories.chunks_mut(size * size).enumerate() {
                results.extend(token(row, head * size, memory));
            }
        }
    }
    [results, flats.concat()].concat()
}

#[test]
fn flat_states_round_trip_and_start_as_in_librwkv() {
    let (mut rng, mut pool) = (Rng::new(1), Pool::new(3));
    for memory in [Memory::Sums, Memory::KeyByValue, Memory::ValueByKey] {
        for heads in HEADS {
            let shape = shape(memory, if memory == Memory::Sums { (1, heads.0 * heads.1) } else { heads });
            let is_exponent = |index: usize| memory == Memory::Sums && index / shape.width % 5 == 4;
            let initial: Vec<_> =
                (0..2 * shape.flat_len()).map(|i| if is_exponent(i) { -1e30 } else { 0.0 }).collect();
            let (mut state, case) = (blank(shape), format!("{shape:?}"));
            assert_same_bits(&case, &initial, &export(&state, None));
            let [first, second] = array::from_fn(|_| rng.normals(2 * shape.flat_len(), 1.0));
            state.import_flat(0..2, &first, None).unwrap();
            assert_same_bits(&case, &first, &export(&state, Some(&mut pool)));
            state.import_flat(0..2, &second, Some(&mut pool)).unwrap();
            assert_same_bits(&case, &second, &export(&state, None));
            state.copy_from(&blank(shape));
            assert_same_bits(&case, &initial, &export(&state, None));
        }
    }
}

#[test]
fn the_token_shift_pairs_each_row_with_its_own_past() {
    let (mut rig, mut rng) = (Rig::threaded(), Rng::new(2));
    for (width, sublayer, slot) in [
        (1, Sublayer::TimeMix, 1),
        (7, Sublayer::ChannelMix, 0),
        (64, Sublayer::TimeMix, 1),
        (1401, Sublayer::ChannelMix, 0),
    ] {
        let shape = shape(Memory::Sums, (1, width));
        let (states, mut flats) = random_states(&mut rng, shape);
        let (x, norm) = (Table::normal(&mut rng, ROWS, width), PlainNorm::new(&mut rng, width, true));
        let mut expected = Vec::new();
        for (flat, rows) in flats.iter_mut().zip(sequences(&LENS)) {
            let last = &mut flat[LAYER * shape.flat_len() + slot * width..][..width];
            for current in rows.map(|row| norm.of(&x.row(row), 0)) {
                expected.extend([&current[..], last].concat());
                last.copy_from_slice(&current);
            }
        }
        expected.extend(flats.concat());
        rig.check(format_args!("width {width}"), &within(1e-6, &expected), |cpu| {
            in_steps(
                cpu,
                (&states, &LENS),
                |cpu, segments, rows| {
                    let mut out = Shifted { current: used_buffer(), previous: used_buffer() };
                    cpu.norm_shift(segments, (LAYER, sublayer), &x.pick(rows), &norm.norm(), &mut out);
                    let pairs = out.current.values().chunks(width).zip(out.previous.values().chunks(width));
                    pairs.flat_map(|(current, previous)| [current, previous].concat()).collect()
                },
                flat_of,
            )
        });
    }
}

/// `Σ eᵃ · v` and `Σ eᵃ` over `terms` of `(a, v)`, both divided by `eᵗ`, and the largest exponent `t`.
fn weighted_sums(terms: &[(f64, f64)]) -> [f64; 3] {
    let top = terms.iter().map(|term| term.0).fold(f64::MIN, f64::max);
    let weights = || terms.iter().map(|(exponent, _)| (exponent - top).exp());
    [weights().zip(terms).map(|(weight, term)| weight * term.1).sum(), weights().sum(), top]
}

#[test]
fn version_4_averages_past_values() {
    let (mut rig, mut rng) = (Rig::threaded(), Rng::new(3));
    // Exponentials of the last case's keys are far outside f32.
    for (width, key_range) in [(1, 2.0), (7, 2.0), (64, 2.0), (80, 2.0), (300, 2.0), (40, 200.0)] {
        let shape = shape(Memory::Sums, (1, width));
        let (key, value) = (
            Table::uniform(&mut rng, ROWS, width, -key_range, key_range),
            Table::normal(&mut rng, ROWS, width),
        );
        let (decay, bonus) =
            (Table::uniform(&mut rng, 1, width, -2.0, 0.0), Table::normal(&mut rng, 1, width));
        let states = LENS.map(|_| blank(shape));
        let (mut expected, mut flats) =
            (Vec::new(), states.each_ref().map(|state| widen(&flat_of(state, 0))));
        for (flat, rows) in flats.iter_mut().zip(sequences(&LENS)) {
            let past = |end: usize, i: usize| -> Vec<_> {
                let term = |row| (key.at(row, i) + (end - 1 - row) as f64 * decay.at(0, i), value.at(row, i));
                (rows.start..end).map(term).collect()
            };
            for (row, i) in rows.clone().flat_map(|row| (0..width).map(move |i| (row, i))) {
                let own = (key.at(row, i) + bonus.at(0, i), value.at(row, i));
                let [numerator, denominator, _] = weighted_sums(&[past(row, i), vec![own]].concat());
                expected.push(numerator / denominator);
            }
            for i in 0..width {
                for (slot, sum) in (2..).zip(weighted_sums(&past(rows.end, i))) {
                    flat[LAYER * shape.flat_len() + slot * width + i] = sum;
                }
            }
        }
        expected.extend(flats.concat());
        // A key's last bit is an error in an exponent.
        rig.check(format_args!("width {width}"), &within(1e-6 * f64::from(key_range), &expected), |cpu| {
            in_steps(
                cpu,
                (&states, &LENS),
                |cpu, segments, rows| {
                    let (key, value, decay, bonus) =
                        (&key.pick(rows), &value.pick(rows), &decay.buffer(), &bonus.buffer());
                    output(|out| cpu.wkv4(segments, Wkv4 { layer: LAYER, key, value, decay, bonus }, out))
                },
                flat_of,
            )
        });
    }
}

#[test]
fn versions_5_and_6() {
    let (mut rig, mut rng) = (Rig::threaded(), Rng::new(4));
    for (heads, per_token) in HEADS.into_iter().flat_map(|heads| [(heads, false), (heads, true)]) {
        let shape = shape(Memory::KeyByValue, heads);
        let (width, size) = (shape.width, shape.values);
        let [r, k, v] = array::from_fn(|_| Table::normal(&mut rng, ROWS, width));
        let w = Table::uniform(&mut rng, if per_token { ROWS } else { 1 }, width, 0.0, 1.0);
        let (u, norm) = (Table::normal(&mut rng, 1, width), PlainNorm::new(&mut rng, width, true));
        let (states, flats) = random_states(&mut rng, shape);
        let expected = by_heads(shape, flats, |row, first, memory| {
            let mut y = vec![0.0; size];
            for (i, by_value) in (first..).zip(memory.chunks_mut(size)) {
                for (j, entry) in by_value.iter_mut().enumerate() {
                    let new = k.at(row, i) * v.at(row, first + j);
                    y[j] += r.at(row, i) * (*entry + u.at(0, i) * new);
                    *entry = w.at(if per_token { row } else { 0 }, i) * *entry + new;
                }
            }
            norm.of(&y, first)
        });
        rig.check(format_args!("heads {heads:?}, per token {per_token}"), &within(5e-6, &expected), |cpu| {
            in_steps(
                cpu,
                (&states, &LENS),
                |cpu, segments, rows| {
                    let [receptance, key, value] = &[&r, &k, &v].map(|table| table.pick(rows));
                    let decay = &if per_token { w.pick(rows) } else { w.buffer() };
                    let decay = if per_token { Decay::PerToken(decay) } else { Decay::Fixed(decay) };
                    let op = Wkv6 {
                        layer: LAYER,
                        receptance,
                        key,
                        value,
                        decay,
                        bonus: &u.buffer(),
                        norm: &norm.norm(),
                    };
                    output(|out| cpu.wkv6(segments, op, out))
                },
                flat_of,
            )
        });
    }
}

#[test]
fn version_7() {
    let (mut rig, mut rng) = (Rig::threaded(), Rng::new(5));
    for (heads, first_layer) in HEADS.into_iter().flat_map(|heads| [(heads, false), (heads, true)]) {
        let shape = shape(Memory::ValueByKey, heads);
        let (width, size) = (shape.width, shape.values);
        let [r, mut k, v, first_value] = array::from_fn(|_| Table::normal(&mut rng, ROWS, width));
        // A key of zeros has no direction to remove.
        k.values[2 * width..][..size].fill(0.0);
        let [w, a, share] = array::from_fn(|_| Table::uniform(&mut rng, ROWS, width, 0.0, 1.0));
        let [removal, replacement] = array::from_fn(|_| Table::normal(&mut rng, 1, width));
        let (bonus, norm) =
            (Table::uniform(&mut rng, 1, width, -0.3, 0.3), PlainNorm::new(&mut rng, width, true));
        let (states, flats) = random_states(&mut rng, shape);
        let expected = by_heads(shape, flats, |row, first, memory| {
            let head = |of: &dyn Fn(usize) -> f64| (first..first + size).map(of).collect::<Vec<_>>();
            let direction = head(&|i| k.at(row, i) * removal.at(0, i));
            let length = dot(&direction, &direction).sqrt().max(1e-12);
            let unit = head(&|i| direction[i - first] / length);
            let key = head(&|i| k.at(row, i) * (1.0 + (a.at(row, i) - 1.0) * replacement.at(0, i)));
            let share = |i| if first_layer { 0.0 } else { share.at(row, i) };
            let value = head(&|i| v.at(row, i) + share(i) * (first_value.at(row, i) - v.at(row, i)));
            let (receptance, mut y) = (head(&|i| r.at(row, i)), Vec::new());
            for (value, by_key) in value.iter().zip(memory.chunks_mut(size)) {
                let recalled = dot(&unit, by_key);
                for (i, entry) in by_key.iter_mut().enumerate() {
                    *entry = w.at(row, first + i) * *entry - unit[i] * a.at(row, first + i) * recalled
                        + key[i] * value;
                }
                y.push(dot(&receptance, by_key));
            }
            let own = dot(&head(&|i| r.at(row, i) * bonus.at(0, i)), &key);
            norm.of(&y, first).iter().zip(value).map(|(y, value)| y + value * own).collect()
        });
        rig.check(
            format_args!("heads {heads:?}, first layer {first_layer}"),
            &within(5e-6, &expected),
            |cpu| {
                in_steps(
                    cpu,
                    (&states, &LENS),
                    |cpu, segments, rows| {
                        let [receptance, decay, key, value, rate, first, share] =
                            &[&r, &w, &k, &v, &a, &first_value, &share].map(|table| table.pick(rows));
                        let [removal, replacement, bonus] =
                            &[&removal, &replacement, &bonus].map(Table::buffer);
                        let (first_value, norm) = ((!first_layer).then_some([first, share]), &norm.norm());
                        let op = Wkv7 {
                            layer: LAYER,
                            receptance,
                            decay,
                            key,
                            value,
                            rate,
                            first_value,
                            removal,
                            replacement,
                            bonus,
                            norm,
                        };
                        output(|out| cpu.wkv7(segments, op, out))
                    },
                    flat_of,
                )
            },
        );
    }
}
