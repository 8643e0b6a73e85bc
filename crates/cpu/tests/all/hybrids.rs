//! The operators of Llama's descendants: norms of heads, GELU, convolutions, the delta rule and experts.

use std::f64::consts::PI;

use redpoll_core::{
    DType,
    backend::{
        Activation, Backend, Convolution, Expert, Experts, FixedShape, GatedDelta, Input, Linear, Weights,
    },
};
use redpoll_cpu::{Buffer, Cpu, Matrix};
use redpoll_testkit::Rng;

use crate::{
    recurrences::{LAYER, flat_of, random_states},
    rig::{PlainNorm, Rig, Table, assert_same_bits, dot, output, within},
    steps::{in_steps, sequences},
};

/// The first is longer than a block of the delta rule.
const LENS: [usize; 3] = [40, 1, 2];
const ROWS: usize = 43;

fn silu(x: f64) -> f64 {
    x / (1.0 + (-x).exp())
}

fn matrix(cpu: &mut Cpu, table: &Table) -> Matrix {
    let bytes: Vec<u8> = table.values.iter().flat_map(|value| value.to_le_bytes()).collect();
    cpu.matrix(Weights::new(DType::F32, [table.rows(), table.width], &bytes)).unwrap()
}

#[test]
fn norms_of_heads_and_added_norms() {
    let (mut rig, mut rng) = (Rig::threaded(), Rng::new(1));
    for (heads, size) in [(1, 1), (3, 7), (2, 256)] {
        let x = Table::normal(&mut rng, ROWS, heads * size);
        let norm = PlainNorm::new(&mut rng, size, false);
        let values: Vec<_> = (0..ROWS).flat_map(|row| x.row(row)).collect();
        let normed: Vec<_> = values.chunks(size).flat_map(|head| norm.of(head, 0)).collect();
        rig.check(format_args!("heads of {size}"), &within(1e-6, &normed), |cpu| {
            let mut x = x.buffer();
            cpu.norm_heads(&mut x, &norm.norm());
            x.values().to_vec()
        });
        let before = Table::normal(&mut rng, ROWS * heads, size);
        let sums: Vec<_> = normed.iter().zip(&before.values).map(|(y, &x)| y + f64::from(x)).collect();
        rig.check(format_args!("added rows of {size}"), &within(1e-6, &sums), |cpu| {
            let mut out = before.buffer();
            cpu.add_norm(&Buffer::new(size, &x.values), &norm.norm(), &mut out);
            out.values().to_vec()
        });
    }
}

/// The normal distribution's share below `x`, by the midpoint rule.
fn normal_share(x: f64) -> f64 {
    let step = x.clamp(-9.0, 9.0) / 4000.0;
    let density = |i: i32| (-0.5 * ((f64::from(i) + 0.5) * step).powi(2)).exp() / (2.0 * PI).sqrt();
    if x.abs() < 9.0 { 0.5 + step * (0..4000).map(density).sum::<f64>() } else { f64::from(x > 0.0) }
}

#[test]
fn both_forms_of_gelu() {
    let edges = [0.0, 1e-30, 1e-4, 9.0, 44.0, 1e4, 1e18, 1e30].map(|x| [x, -x]).concat();
    let x = Table { width: 1, values: [Rng::new(2).normals(300, 2.5), edges].concat() };
    let by_tanh = |x: f64| 0.5 + 0.5 * ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh();
    let forms: [(_, &dyn Fn(f64) -> f64); 2] =
        [(Activation::Gelu, &normal_share), (Activation::GeluTanh, &by_tanh)];
    for (activation, share) in forms {
        let expected: Vec<_> = x.values.iter().map(|&x| f64::from(x) * share(x.into())).collect();
        Rig::new().check(format_args!("{activation:?}"), &within(5e-7, &expected), |cpu| {
            let one = matrix(cpu, &Table { width: 1, values: vec![1.0] });
            output(|out| {
                cpu.linear(&mut [Linear::store(&one, Input::Plain(&x.buffer()), out).then(activation)])
            })
        });
    }
}

#[test]
fn convolutions_continue_from_their_earlier_inputs() {
    let (mut rig, mut rng) = (Rig::threaded(), Rng::new(3));
    // LFM2 multiplies the input, and Gated DeltaNet has an activation.
    for (width, count, is_product) in [(1, 2, true), (7, 3, true), (530, 4, false), (16, 1, false)] {
        let shape = FixedShape::convolution(width, count);
        let (states, mut flats) = random_states(&mut rng, shape);
        let [x, times] = [(); 2].map(|()| Table::normal(&mut rng, ROWS, width));
        let taps = Table::normal(&mut rng, count, width);
        let mut expected = Vec::new();
        for (flat, rows) in flats.iter_mut().zip(sequences(&LENS)) {
            let mut inputs = flat.split_off(LAYER * shape.flat_len());
            for row in rows {
                inputs.extend(
                    (0..width).map(|i| x.at(row, i) * if is_product { times.at(row, i) } else { 1.0 }),
                );
                for i in 0..width {
                    let sum = (0..count).map(|tap| taps.at(tap, i) * inputs[tap * width + i]).sum();
                    expected.push(if is_product { sum } else { silu(sum) });
                }
                inputs.drain(..width);
            }
            flat.extend(inputs);
        }
        expected.extend(flats.concat());
        let activation = if is_product { Activation::Identity } else { Activation::Silu };
        rig.check(format_args!("{shape:?}"), &within(2e-6, &expected), |cpu| {
            in_steps(
                cpu,
                (&states, &LENS),
                |cpu, segments, rows| {
                    let [x, times, taps] = &[x.pick(rows), times.pick(rows), taps.buffer()];
                    let op =
                        Convolution { layer: LAYER, x, times: is_product.then_some(times), taps, activation };
                    output(|out| cpu.convolve(segments, op, out))
                },
                flat_of,
            )
        });
    }
}

/// One token of one head. `memory` is `[key][value]`.
fn delta_rule(memory: &mut [f64], [q, k, v]: [&[f64]; 3], decay: f64, rate: f64) -> Vec<f64> {
    let unit = |x: &[f64]| x.iter().map(|value| value / (dot(x, x) + 1e-6).sqrt()).collect::<Vec<_>>();
    let (q, k) = (unit(q), unit(k));
    let column = |memory: &[f64], j: usize| memory[j..].iter().step_by(v.len()).copied().collect::<Vec<_>>();
    memory.iter_mut().for_each(|cell| *cell *= decay);
    for j in 0..v.len() {
        let change = rate * (v[j] - dot(&k, &column(memory, j)));
        (0..k.len()).for_each(|i| memory[i * v.len() + j] += k[i] * change);
    }
    (0..v.len()).map(|j| dot(&q, &column(memory, j)) / (k.len() as f64).sqrt()).collect()
}

#[test]
fn the_gated_delta_rule() {
    let (mut rig, mut rng) = (Rig::threaded(), Rng::new(4));
    for (key_heads, heads, keys, values) in [(1, 1, 1, 2), (2, 6, 7, 19), (2, 2, 40, 8), (1, 1, 32, 80)] {
        let shape = FixedShape { heads, keys, values, ..FixedShape::convolution(5, 3) };
        let (states, mut flats) = random_states(&mut rng, shape);
        let qkv = Table::normal(&mut rng, ROWS, 2 * key_heads * keys + heads * values);
        let rate = Table::uniform(&mut rng, ROWS, heads, 0.0, 1.0);
        let mut time_step = Table::normal(&mut rng, ROWS, heads);
        // Their exponentials are outside f32.
        time_step.values[9] = 100.0;
        time_step.values[20] = -200.0;
        let decay = Table::uniform(&mut rng, 1, heads, -0.3, 0.0);
        let norm = PlainNorm::new(&mut rng, values, false);
        let mut expected = Vec::new();
        for (flat, rows) in flats.iter_mut().zip(sequences(&LENS)) {
            let memories = &mut flat[LAYER * shape.flat_len() + shape.inputs * shape.width..];
            for row in rows {
                let x = qkv.row(row);
                for (head, memory) in memories.chunks_mut(keys * values).enumerate() {
                    let q = &x[head % key_heads * keys..][..keys];
                    let k = &x[(key_heads + head % key_heads) * keys..][..keys];
                    let v = &x[2 * key_heads * keys + head * values..][..values];
                    let kept = (decay.at(0, head) * time_step.at(row, head).exp().ln_1p()).exp();
                    expected.extend(norm.of(&delta_rule(memory, [q, k, v], kept, rate.at(row, head)), 0));
                }
            }
        }
        expected.extend(flats.concat());
        rig.check(format_args!("{shape:?}"), &within(1e-5, &expected), |cpu| {
            in_steps(
                cpu,
                (&states, &LENS),
                |cpu, segments, rows| {
                    let [qkv, rate, time_step] = &[&qkv, &rate, &time_step].map(|table| table.pick(rows));
                    let (decay, norm) = (&decay.buffer(), &norm.norm());
                    let op = GatedDelta { layer: LAYER, qkv, key_heads, rate, time_step, decay, norm };
                    output(|out| cpu.gated_delta(segments, op, out))
                },
                flat_of,
            )
        });
    }
}

#[test]
fn each_token_takes_its_best_experts() {
    let (mut rig, mut rng) = (Rig::threaded(), Rng::new(5));
    let (width, hidden) = (37, 9);
    let times =
        |table: &Table, x: &[f64]| (0..table.rows()).map(|i| dot(&table.row(i), x)).collect::<Vec<_>>();
    for (count, chosen, normalised) in [(1, 1, false), (11, 6, true), (40, 2, false)] {
        let sizes = [[hidden, width], [hidden, width], [width, hidden]];
        let weights: Vec<_> = (0..count)
            .map(|_| sizes.map(|[rows, columns]| Table::uniform(&mut rng, rows, columns, -0.3, 0.3)))
            .collect();
        let [x, before, shared] = [(); 3].map(|()| Table::normal(&mut rng, ROWS, width));
        let shared_share = Table::uniform(&mut rng, ROWS, 1, 0.0, 1.0);
        let mut scores = Table::normal(&mut rng, ROWS, count);
        scores.values[..count].fill(0.5);
        let mut expected = Vec::new();
        for row in 0..ROWS {
            let mut order: Vec<_> = (0..count).collect();
            order.sort_by(|&a, &b| scores.at(row, b).total_cmp(&scores.at(row, a)));
            let counted = &order[..if normalised { chosen } else { count }];
            let total: f64 = counted.iter().map(|&expert| scores.at(row, expert).exp()).sum();
            let mut sums = before.row(row);
            for &expert in &order[..chosen] {
                let [gate, up, down] = &weights[expert];
                let pairs = times(gate, &x.row(row)).into_iter().zip(times(up, &x.row(row)));
                let results = times(down, &pairs.map(|(gate, up)| silu(gate) * up).collect::<Vec<_>>());
                (0..width).for_each(|i| sums[i] += scores.at(row, expert).exp() / total * results[i]);
            }
            if normalised {
                (0..width).for_each(|i| sums[i] += shared_share.at(row, 0) * shared.at(row, i));
            }
            expected.extend(sums);
        }
        rig.check(format_args!("{chosen} of {count}"), &within(3e-6, &expected), |cpu| {
            let experts = weights.iter().map(|tables| tables.each_ref().map(|table| matrix(cpu, table)));
            let experts = &experts.map(|[gate, up, down]| Expert { gate, up, down }).collect::<Vec<_>>();
            let mut mix = |rows: &[usize]| {
                let [x, scores, shared, share] =
                    &[&x, &scores, &shared, &shared_share].map(|table| table.pick(rows));
                let mut out = before.pick(rows);
                let shared = normalised.then_some([shared, share]);
                cpu.add_experts(Experts { x, scores, experts, chosen, normalised, shared }, &mut out);
                out.values().to_vec()
            };
            let rows: Vec<_> = (0..ROWS).collect();
            let together = mix(&rows);
            for size in [1, 3] {
                assert_same_bits(size, &together, &rows.chunks(size).flat_map(&mut mix).collect::<Vec<_>>());
            }
            together
        });
    }
}
