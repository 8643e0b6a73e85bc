//! RWKV's recurrences. A task is one head of one sequence, and runs through its tokens in order
//! with the head's memory in the first-level cache.

use bytemuck::cast_slice_mut;
use redpoll_core::backend::{Decay, Segment, Wkv4, Wkv6, Wkv7};

use crate::{
    Buffer, Cpu,
    heads::{Head, for_each_head, strips},
    isa::{Floats, LANES, Simd, prefetch},
    math::exp,
    norm::normalize,
};

/// Arrays of a head's size that RWKV-7 needs.
const WORK_ARRAYS: usize = 7;

pub(crate) fn wkv4(cpu: &mut Cpu, segments: &mut [Segment<'_, Cpu>], op: Wkv4<'_, Cpu>, out: &mut Buffer) {
    let isa = cpu.isa;
    for_each_head(cpu, segments, op.layer, 0, out, |mut head, _| dispatch!(isa, |s| run4(s, &op, &mut head)));
}

pub(crate) fn wkv6(cpu: &mut Cpu, segments: &mut [Segment<'_, Cpu>], op: Wkv6<'_, Cpu>, out: &mut Buffer) {
    let isa = cpu.isa;
    for_each_head(cpu, segments, op.layer, 1, out, |mut head, y| {
        dispatch!(isa, |s| run6(s, &op, &mut head, cast_slice_mut(y)))
    });
}

pub(crate) fn wkv7(cpu: &mut Cpu, segments: &mut [Segment<'_, Cpu>], op: Wkv7<'_, Cpu>, out: &mut Buffer) {
    let isa = cpu.isa;
    for_each_head(cpu, segments, op.layer, WORK_ARRAYS, out, |mut head, scratch| {
        let mut arrays = scratch.chunks_exact_mut(scratch.len() / WORK_ARRAYS).map(cast_slice_mut);
        let work = std::array::from_fn(|_| arrays.next().unwrap_or_default());
        dispatch!(isa, |s| run7(s, &op, &mut head, work))
    });
}

/// The sums are kept as `e^exponent · sum`, so that no exponential overflows.
#[inline(always)]
fn run4<S: Simd>(s: S, op: &Wkv4<'_, Cpu>, head: &mut Head<'_>) {
    let (decay, bonus) = (head.weights(op.decay), head.weights(op.bonus));
    for row in head.rows.clone() {
        let (keys, values) = (head.of(op.key, row), head.of(op.value, row));
        for at in (0..keys.len()).step_by(LANES) {
            let sums = &mut head.memory.as_chunks_mut::<3>().0[at / LANES];
            let (numerator, denominator, exponent) = (s.load(&sums[0]), s.load(&sums[1]), s.load(&sums[2]));
            let (key, value) = (s.load_at(keys, at), s.load_at(values, at));

            let boosted = key + s.load_at(bonus, at);
            let top = exponent.max(boosted);
            let (old, new) = (exp(s, exponent - top), exp(s, boosted - top));
            let y = old.mul_add(numerator, new * value) / old.mul_add(denominator, new);

            let decayed = exponent + s.load_at(decay, at);
            let top = decayed.max(key);
            let (old, new) = (exp(s, decayed - top), exp(s, key - top));
            sums[0] = old.mul_add(numerator, new * value).to_array();
            sums[1] = old.mul_add(denominator, new).to_array();
            sums[2] = top.to_array();
            y.store_at(head.output(row), at);
        }
    }
}

#[inline(always)]
fn run6<S: Simd>(s: S, op: &Wkv6<'_, Cpu>, head: &mut Head<'_>, y: &mut [f32]) {
    let (size, bonus) = (head.channels.len(), head.weights(op.bonus));
    for row in head.rows.clone() {
        let (r, k, v) = (head.of(op.receptance, row), head.of(op.key, row), head.of(op.value, row));
        let w = match op.decay {
            Decay::Fixed(decay) => head.weights(decay),
            Decay::PerToken(decay) => head.of(decay, row),
        };
        let own_share = s.splat(triple_dot(s, r, k, bonus));
        let (r, k, w) = (&r[..size], &k[..size], &w[..size]);
        for_strips!(S, size.div_ceil(LANES), |first, J| {
            let strips = strips::<J>(head.memory, size, first);
            let (mut values, mut reads) = ([s.zero(); J], [s.zero(); J]);
            for j in 0..J {
                values[j] = s.load_at(v, (first + j) * LANES);
                reads[j] = values[j] * own_share;
            }
            for i in 0..size {
                for j in 0..J {
                    let old = s.load(&strips[j][i]);
                    reads[j] = old.mul_add(s.splat(r[i]), reads[j]);
                    strips[j][i] = old.mul_add(s.splat(w[i]), values[j] * s.splat(k[i])).to_array();
                }
            }
            for j in 0..J {
                reads[j].store_at(y, (first + j) * LANES);
            }
        });
        normalize(s, &y[..size], op.norm, head.channels.clone(), head.output(row));
    }
}

/// ```text
/// for each token:
///     recalled = κ · S
///     for each key i:  S[i] = w[i] · S[i] − κ[i] · a[i] · recalled + k′[i] · v
///     y = r · S
/// ```
///
/// `κ · S` is needed before a token can update `S`. It is summed while the token before writes
/// `S`, so a prompt passes over the memory once for each token, not twice.
#[inline(always)]
fn run7<S: Simd>(s: S, op: &Wkv7<'_, Cpu>, head: &mut Head<'_>, work: [&mut [f32]; WORK_ARRAYS]) {
    let [mut unit, mut next_unit, removed, written, values, recalled, y] = work;
    let size = head.channels.len();
    let (removal, replacement, bonus) =
        (head.weights(op.removal), head.weights(op.replacement), head.weights(op.bonus));

    unit_key(s, &op.key.row(head.rows.start)[head.channels.clone()], removal, next_unit);
    for_strips!(S, size.div_ceil(LANES), |first, J| {
        let (strips, unit) = (strips::<J>(head.memory, size, first), &next_unit[..size]);
        let mut sums = [s.zero(); J];
        for i in 0..size {
            for j in 0..J {
                sums[j] = s.load(&strips[j][i]).mul_add(s.splat(unit[i]), sums[j]);
            }
        }
        for j in 0..J {
            sums[j].store_at(recalled, (first + j) * LANES);
        }
    });

    for row in head.rows.clone() {
        (unit, next_unit) = (next_unit, unit);
        let next_row = (row + 1).min(head.rows.end - 1);
        unit_key(s, head.of(op.key, next_row), removal, next_unit);
        let (r, w) = (head.of(op.receptance, row), head.of(op.decay, row));
        let (k, v, a) =
            (&op.key.row(row)[head.channels.clone()], head.of(op.value, row), head.of(op.rate, row));
        let first_value = op.first_value.map(
            #[inline(always)]
            |[first, share]| [head.of(first, row), head.of(share, row)],
        );
        for at in (0..size).step_by(LANES) {
            let (rate, mut value) = (s.load_at(a, at), s.load_at(v, at));
            (s.zero() - s.load_at(unit, at) * rate).store_at(removed, at);
            let boost = (rate - s.splat(1.0)).mul_add(s.load_at(replacement, at), s.splat(1.0));
            (s.load_at(k, at) * boost).store_at(written, at);
            if let Some([first, share]) = first_value {
                value = s.load_at(share, at).mul_add(s.load_at(first, at) - value, value);
            }
            value.store_at(values, at);
        }

        // The last token also fetches the next head's memory, which a decoding step finds cold.
        let ahead = if row == next_row { head.memory.len() } else { 0 };
        let (r, w, removed, written, next) =
            (&r[..size], &w[..size], &removed[..size], &written[..size], &next_unit[..size]);
        for_strips!(S, size.div_ceil(LANES), |first, J| {
            let strips = strips::<J>(head.memory, size, first);
            let [mut value, mut old_recall, mut recall, mut read] = [[s.zero(); J]; 4];
            for j in 0..J {
                value[j] = s.load_at(values, (first + j) * LANES);
                old_recall[j] = s.load_at(recalled, (first + j) * LANES);
            }
            for i in 0..size {
                for j in 0..J {
                    prefetch(strips[j].as_ptr().wrapping_add(ahead + i));
                    let kept = s.load(&strips[j][i]) * s.splat(w[i]);
                    let new = value[j]
                        .mul_add(s.splat(written[i]), old_recall[j].mul_add(s.splat(removed[i]), kept));
                    strips[j][i] = new.to_array();
                    read[j] = new.mul_add(s.splat(r[i]), read[j]);
                    recall[j] = new.mul_add(s.splat(next[i]), recall[j]);
                }
            }
            for j in 0..J {
                read[j].store_at(y, (first + j) * LANES);
                recall[j].store_at(recalled, (first + j) * LANES);
            }
        });

        let (own_share, channels) = (s.splat(triple_dot(s, r, written, bonus)), head.channels.clone());
        let out = head.output(row);
        normalize(s, &y[..size], op.norm, channels, out);
        for at in (0..size).step_by(LANES) {
            s.load_at(values, at).mul_add(own_share, s.load_at(out, at)).store_at(out, at);
        }
    }
}

/// `key · removal`, scaled to length 1.
#[inline(always)]
fn unit_key<S: Simd>(s: S, key: &[f32], removal: &[f32], unit: &mut [f32]) {
    let mut squares = s.zero();
    for at in (0..key.len()).step_by(LANES) {
        let product = s.load_at(key, at) * s.load_at(removal, at);
        squares = product.mul_add(product, squares);
    }
    let scale = s.splat(1.0 / squares.sum().sqrt().max(1e-12));
    for at in (0..key.len()).step_by(LANES) {
        (s.load_at(key, at) * s.load_at(removal, at) * scale).store_at(unit, at);
    }
}

/// `Σ a · b · c`.
#[inline(always)]
fn triple_dot<S: Simd>(s: S, a: &[f32], b: &[f32], c: &[f32]) -> f32 {
    let mut sums = s.zero();
    for at in (0..a.len()).step_by(LANES) {
        sums = (s.load_at(a, at) * s.load_at(b, at)).mul_add(s.load_at(c, at), sums);
    }
    sums.sum()
}
