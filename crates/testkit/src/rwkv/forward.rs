//! The forward pass of every RWKV generation, a token at a time in `f64`.
//!
//! `x` is a sublayer's normed input and `p` the previous token's. Within a head, `i` counts keys and
//! `j` values.

use super::{Rwkv, Version};
use crate::Output;
use crate::math::{add, dot, lerp, map, mul, narrow, sigmoid, silu, standardize, widen, zip};
use crate::tensor::Scope;

const NORM_EPS: f64 = 1e-5;

impl Rwkv {
    /// The flat state before any token.
    pub fn initial_state(&self) -> Vec<f32> {
        let width = self.width();
        let layer = match self.version() {
            Version::V4 => [vec![0.0; 4 * width], vec![-1e30; width]].concat(),
            version => {
                let per_head = if version == Version::V7 { "r_k" } else { "time_decay" };
                let heads = self.tensors[&format!("blocks.0.att.{per_head}")].shape[0];
                vec![0.0; (2 + width / heads) * width]
            }
        };
        layer.repeat(self.layers())
    }

    /// Runs `tokens` from the initial state.
    pub fn run(&self, tokens: &[u32]) -> Output {
        self.run_from(&self.initial_state(), tokens)
    }

    /// Runs `tokens` from a flat state.
    pub fn run_from(&self, state: &[f32], tokens: &[u32]) -> Output {
        let mut state = widen(state);
        let logits = tokens.iter().map(|&token| narrow(&self.step(token, &mut state))).collect();
        Output { tokens: tokens.to_vec(), logits, state: narrow(&state) }
    }

    fn step(&self, token: u32, state: &mut [f64]) -> Vec<f64> {
        let model = Scope {
            tensors: &self.tensors,
            prefix: String::new(),
            round_activations: self.round_activations,
        };
        let (version, width) = (self.version(), self.width());
        let mut h = layer_norm(&model.within("blocks.0.ln0"), &model.row("emb.weight", token as usize));
        let mut first_values = None;
        for (layer, state) in state.chunks_mut(state.len() / self.layers()).enumerate() {
            let block = model.within(&format!("blocks.{layer}"));
            let (shifts, memory) = state.split_at_mut(2 * width);
            let (ffn_p, att_p) = shifts.split_at_mut(width);

            let (att, x) = (block.within("att"), layer_norm(&block.within("ln1"), &h));
            let mixed = match version {
                Version::V4 => v4(&att, &x, att_p, memory),
                Version::V5_1 | Version::V5_2 => v5(&att, &x, att_p, memory),
                Version::V6 => v6(&att, &x, att_p, memory),
                Version::V7 => v7(&att, &x, att_p, memory, &mut first_values),
            };
            h = add(&h, &att.times("output.weight", &mixed));
            att_p.copy_from_slice(&x);

            let x = layer_norm(&block.within("ln2"), &h);
            h = add(&h, &feed_forward(&block.within("ffn"), version, &x, ffn_p));
            ffn_p.copy_from_slice(&x);
        }
        model.times("head.weight", &layer_norm(&model.within("ln_out"), &h))
    }
}

fn layer_norm(norm: &Scope, x: &[f64]) -> Vec<f64> {
    group_norm(norm, x, x.len(), NORM_EPS)
}

fn group_norm(norm: &Scope, x: &[f64], size: usize, eps: f64) -> Vec<f64> {
    let standard: Vec<f64> = x.chunks(size).flat_map(|group| standardize(group, eps)).collect();
    add(&mul(&standard, &norm.vector("weight")), &norm.vector("bias"))
}

fn feed_forward(ffn: &Scope, version: Version, x: &[f64], p: &[f64]) -> Vec<f64> {
    let shift = |c: char| match version {
        Version::V7 => lerp(x, p, &ffn.vector(&format!("x_{c}"))),
        Version::V6 => lerp(x, p, &ffn.vector(&format!("time_maa_{c}"))),
        _ => lerp(p, x, &ffn.vector(&format!("time_mix_{c}"))),
    };
    let out = ffn.times("value.weight", &map(&ffn.times("key.weight", &shift('k')), |k| k.max(0.0).powi(2)));
    if version == Version::V7 {
        return out;
    }
    mul(&out, &map(&ffn.times("receptance.weight", &shift('r')), sigmoid))
}

/// Receptance, key and value, each from its own token shift.
fn project(att: &Scope, shift: impl Fn(char) -> Vec<f64>) -> [Vec<f64>; 3] {
    [("receptance.weight", 'r'), ("key.weight", 'k'), ("value.weight", 'v')]
        .map(|(name, c)| att.times(name, &shift(c)))
}

/// `{stem}2 · activation({stem}1 · x)`.
fn low_rank(att: &Scope, stem: &str, x: &[f64], activation: fn(f64) -> f64) -> Vec<f64> {
    att.times(&format!("{stem}2"), &map(&att.times(&format!("{stem}1"), x), activation))
}

fn v4(att: &Scope, x: &[f64], p: &[f64], memory: &mut [f64]) -> Vec<f64> {
    let [r, k, v] = project(att, |c| lerp(p, x, &att.vector(&format!("time_mix_{c}"))));
    let (u, w, width) = (att.vector("time_first"), att.vector("time_decay"), x.len());
    let channel = |c: usize| {
        let (aa, bb, pp) = (memory[c], memory[width + c], memory[2 * width + c]);
        // The numerator and the denominator of a weighted mean, both divided by e^q.
        let extend = |past: f64, now: f64| {
            let q = past.max(now);
            let (past, now) = ((past - q).exp(), (now - q).exp());
            (past * aa + now * v[c], past * bb + now, q)
        };
        let (numerator, denominator, _) = extend(pp, u[c] + k[c]);
        (memory[c], memory[width + c], memory[2 * width + c]) = extend(pp + w[c], k[c]);
        sigmoid(r[c]) * numerator / denominator
    };
    (0..width).map(channel).collect()
}

fn v5(att: &Scope, x: &[f64], p: &[f64], memory: &mut [f64]) -> Vec<f64> {
    let shift = |c: char| lerp(p, x, &att.vector(&format!("time_mix_{c}")));
    // 5.1 has one value for a whole head.
    let per_channel = |name: &str| {
        let values = att.vector(name);
        (0..x.len()).map(|c| values[c * values.len() / x.len()]).collect::<Vec<_>>()
    };
    let gated = att.find("gate.weight").is_some();
    let u = per_channel(if gated { "time_faaaa" } else { "time_first" });
    let y = decayed_sums(project(att, shift), &per_channel("time_decay"), &u, memory);
    // rwkv.cpp's ε, which ggmf files are run with. Training used 64e-5.
    let y = group_norm(&att.within("ln_x"), &y, memory.len() / x.len(), 1e-5);
    if gated { mul(&y, &map(&att.times("gate.weight", &shift('g')), silu)) } else { y }
}

fn v6(att: &Scope, x: &[f64], p: &[f64], memory: &mut [f64]) -> Vec<f64> {
    let t = map(&att.times("time_maa_w1", &lerp(x, p, &att.vector("time_maa_x"))), f64::tanh);
    let shift = |c: char| {
        let (n, rank) = ("wkvrg".find(c).unwrap(), t.len() / 5);
        let part = &t[n * rank..][..rank];
        let extra: Vec<f64> = att.row("time_maa_w2", n).chunks(rank).map(|row| dot(row, part)).collect();
        lerp(x, p, &add(&att.vector(&format!("time_maa_{c}")), &extra))
    };
    let w = add(&att.vector("time_decay"), &low_rank(att, "time_decay_w", &shift('w'), f64::tanh));
    let w = map(&w, |w| (-w.exp()).exp());
    let y = decayed_sums(project(att, shift), &w, &att.vector("time_faaaa"), memory);
    let y = group_norm(&att.within("ln_x"), &y, memory.len() / x.len(), 64e-5);
    mul(&y, &map(&att.times("gate.weight", &shift('g')), silu))
}

/// The recurrence of v5 and v6, over a state laid out as `[head][key][value]`.
fn decayed_sums([r, k, v]: [Vec<f64>; 3], w: &[f64], u: &[f64], memory: &mut [f64]) -> Vec<f64> {
    let n = memory.len() / r.len();
    let mut y = vec![0.0; r.len()];
    for (i, row) in memory.chunks_mut(n).enumerate() {
        for (j, s) in (i / n * n..).zip(row) {
            y[j] += r[i] * (u[i] * k[i] * v[j] + *s);
            *s = w[i] * *s + k[i] * v[j];
        }
    }
    y
}

fn v7(
    att: &Scope,
    x: &[f64],
    p: &[f64],
    memory: &mut [f64],
    first_values: &mut Option<Vec<f64>>,
) -> Vec<f64> {
    let n = memory.len() / x.len();
    let shift = |c: char| lerp(x, p, &att.row("x_rwkvag", "rwkvag".find(c).unwrap()));
    let fraction = |c: char, activation: fn(f64) -> f64| {
        map(
            &add(&att.vector(&format!("{c}0")), &low_rank(att, &c.to_string(), &shift(c), activation)),
            sigmoid,
        )
    };
    let [r, k, v] = project(att, shift);
    let w = map(&fraction('w', f64::tanh), |w| (-0.606531 * w).exp());
    let a = fraction('a', |a| a);
    let unit_length = |head: &[f64]| map(head, |k| k / dot(head, head).sqrt().max(1e-12));
    let kappa: Vec<f64> = mul(&k, &att.vector("k_k")).chunks(n).flat_map(unit_length).collect();
    let k = mul(&k, &zip(&a, &att.vector("k_a"), |a, k_a| 1.0 + (a - 1.0) * k_a));
    let v = match first_values {
        None => first_values.insert(v).clone(),
        Some(first) => lerp(&v, first, &fraction('v', |v| v)),
    };

    // The state is `[head][value][key]`.
    let (mut y, mut bonus, r_k) = (Vec::new(), Vec::new(), mul(&r, &att.vector("r_k")));
    for (j, row) in memory.chunks_mut(n).enumerate() {
        let head = j / n * n..(j / n + 1) * n;
        let recalled = dot(row, &kappa[head.clone()]);
        for (i, s) in head.clone().zip(row.iter_mut()) {
            *s = *s * w[i] - recalled * kappa[i] * a[i] + v[j] * k[i];
        }
        y.push(dot(row, &r[head.clone()]));
        bonus.push(v[j] * dot(&r_k[head.clone()], &k[head]));
    }
    let y = add(&group_norm(&att.within("ln_x"), &y, n, 64e-5), &bonus);
    mul(&y, &low_rank(att, "g", &shift('g'), sigmoid))
}
