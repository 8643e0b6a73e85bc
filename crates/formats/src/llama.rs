//! The canonical form of Llama tensors.

use crate::{
    LlamaConfig, Tensors,
    error::{Result, ensure, error},
    tensor::{ByName, layer_field},
};

pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";
pub(crate) const LAYER: &str = "model.layers.";

/// Checks that every size in `config` but the context is backed by a tensor of that size.
pub(crate) fn check(config: &LlamaConfig, tensors: &Tensors) -> Result<()> {
    let &LlamaConfig { vocab, width, hidden, layers, heads, kv_heads, head_size, context, .. } = config;
    ensure!(
        layers > 0 && context > 0,
        Invalid,
        "a model cannot have {layers} layers and a context of {context}"
    );
    ensure!(
        heads > 0 && heads.is_multiple_of(kv_heads),
        Invalid,
        "{kv_heads} key-value heads do not divide {heads} heads"
    );
    ensure!(head_size.is_multiple_of(2), Invalid, "the head size of {head_size} is odd");
    let (eps, base) = (config.norm_eps, config.rope.base);
    ensure!(eps.is_finite() && eps >= 0.0, Invalid, "the norm's epsilon is {eps}");
    ensure!(base.is_finite() && base > 1.0, Invalid, "the RoPE base is {base}");

    let expect = |name: &str, expected: [usize; 2]| {
        let shape = tensors.require(name)?.shape();
        if shape == expected {
            return Ok(());
        }
        Err(error!(BadShape, "its shape is {shape:?}, but the settings give {expected:?}").in_tensor(name))
    };
    expect(EMBEDDING, [vocab, width])?;
    (0..layers).try_for_each(|layer| {
        expect(&format!("{LAYER}{layer}.self_attn.q_proj.weight"), [heads.saturating_mul(head_size), width])?;
        expect(&format!("{LAYER}{layer}.self_attn.k_proj.weight"), [kv_heads * head_size, width])?;
        expect(&format!("{LAYER}{layer}.mlp.up_proj.weight"), [hidden, width])
    })
}

/// Moves the query and key rows of each head from pairs `(2i, 2i + 1)` to `(i, i + head_size / 2)`.
pub(crate) fn split_rope_pairs(tensors: &mut Tensors, head_size: usize) -> Result<()> {
    let half = head_size / 2;
    reorder_heads(tensors, head_size, move |row| row % half * 2 + row / half)
}

/// The inverse of [`split_rope_pairs`].
pub(crate) fn join_rope_pairs(tensors: &mut Tensors, head_size: usize) -> Result<()> {
    let half = head_size / 2;
    reorder_heads(tensors, head_size, move |row| row % 2 * half + row / 2)
}

fn reorder_heads(
    tensors: &mut Tensors,
    head_size: usize,
    from: impl Fn(usize) -> usize + Copy + Send + Sync + 'static,
) -> Result<()> {
    tensors.update(|name, tensor| {
        let field = layer_field(name, LAYER).map_or("", |(_, field)| field);
        if !field.starts_with("self_attn.q_proj.") && !field.starts_with("self_attn.k_proj.") {
            return Ok(tensor);
        }
        let shape = tensor.shape();
        let whole_heads = shape.first().is_some_and(|rows| rows.is_multiple_of(head_size));
        ensure!(whole_heads, BadShape, "shape {shape:?} is not heads of {head_size} rows");
        Ok(tensor.gather_rows(move |row| row - row % head_size + from(row % head_size)))
    })
}
