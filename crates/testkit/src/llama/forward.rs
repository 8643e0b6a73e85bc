//! Llama's forward pass, a token at a time in `f64`.

use std::f64::consts::TAU;

use super::{Llama, LlamaSpec, RopeScaling};
use crate::Output;
use crate::math::{add, dot, map, mul, narrow, silu, unit_rms};
use crate::tensor::Scope;

/// One layer's keys and values, by position.
type Cache = Vec<(Vec<f64>, Vec<f64>)>;

impl Llama {
    /// Runs `tokens` from position 0.
    pub fn run(&self, tokens: &[u32]) -> Output {
        let mut caches = vec![Cache::new(); self.spec.layers];
        let logits = tokens.iter().map(|&token| narrow(&self.step(token, &mut caches))).collect();
        Output { tokens: tokens.to_vec(), logits, state: Vec::new() }
    }

    fn step(&self, token: u32, caches: &mut [Cache]) -> Vec<f64> {
        const EMBEDDING: &str = "model.embed_tokens.weight";
        let model = Scope {
            tensors: &self.tensors,
            prefix: String::new(),
            round_activations: self.round_activations,
        };
        let norm = |x: &[f64], weight: Vec<f64>| mul(&unit_rms(x, self.spec.norm_eps), &weight);
        let mut h = model.row(EMBEDDING, token as usize);
        for (layer, cache) in caches.iter_mut().enumerate() {
            let block = model.within(&format!("model.layers.{layer}"));
            let x = norm(&h, block.vector("input_layernorm.weight"));
            h = add(&h, &attention(&self.spec, &block.within("self_attn"), &x, cache));

            let (mlp, x) = (block.within("mlp"), norm(&h, block.vector("post_attention_layernorm.weight")));
            let inner = mul(&map(&linear(&mlp, "gate_proj", &x), silu), &linear(&mlp, "up_proj", &x));
            h = add(&h, &linear(&mlp, "down_proj", &inner));
        }
        let head = if model.find("lm_head.weight").is_some() { "lm_head.weight" } else { EMBEDDING };
        model.times(head, &norm(&h, model.vector("model.norm.weight")))
    }
}

fn linear(scope: &Scope, name: &str, x: &[f64]) -> Vec<f64> {
    let layer = scope.within(name);
    let y = layer.times("weight", x);
    if layer.find("bias").is_some() { add(&y, &layer.vector("bias")) } else { y }
}

fn attention(spec: &LlamaSpec, scope: &Scope, x: &[f64], cache: &mut Cache) -> Vec<f64> {
    let (n, position) = (spec.head_size, cache.len());
    let [queries, keys] = ["q_proj", "k_proj"].map(|name| rotate(spec, linear(scope, name, x), position));
    cache.push((keys, linear(scope, "v_proj", x)));

    let mut out = Vec::new();
    for (head, query) in queries.chunks(n).enumerate() {
        let start = head / (spec.heads / spec.kv_heads) * n;
        let scores: Vec<f64> =
            cache.iter().map(|(k, _)| dot(query, &k[start..][..n]) / (n as f64).sqrt()).collect();
        let top = scores.iter().copied().fold(f64::MIN, f64::max);
        let weights = map(&scores, |score| (score - top).exp());
        let total: f64 = weights.iter().sum();
        let mean = |j: usize| cache.iter().zip(&weights).map(|((_, v), w)| w * v[j]).sum::<f64>() / total;
        out.extend((start..start + n).map(mean));
    }
    linear(scope, "o_proj", &out)
}

/// Turns each head's pairs `(i, i + head_size / 2)`.
fn rotate(spec: &LlamaSpec, mut heads: Vec<f64>, position: usize) -> Vec<f64> {
    let half = spec.head_size / 2;
    for i in 0..half {
        let speed = spec.rope_base.powf(-(i as f64) / half as f64);
        let speed = match spec.rope_scaling {
            None => speed,
            Some(RopeScaling::Linear(factor)) => speed / factor,
            Some(RopeScaling::Llama3 { factor, low, high, original_context }) => {
                let turns = original_context as f64 * speed / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                kept * speed + (1.0 - kept) * speed / factor
            }
        };
        let (sin, cos) = (position as f64 * speed).sin_cos();
        for head in heads.chunks_mut(spec.head_size) {
            let (a, b) = (head[i], head[i + half]);
            (head[i], head[i + half]) = (a * cos - b * sin, b * cos + a * sin);
        }
    }
    heads
}
