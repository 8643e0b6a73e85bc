//! The ways in which files pack a decoder's tensors, each beside its inverse. None rounds a value.

use super::{DecoderConfig, FeedForward, LAYER, Mixer};
use crate::{
    Tensor, Tensors,
    error::{Result, ensure},
    tensor::{ByName, layer_field},
};

/// Moves the query and key rows of each head from pairs `(2i, 2i + 1)` to `(i, i + head_size / 2)`.
pub(crate) fn split_rope_pairs(tensors: &mut Tensors, config: &DecoderConfig) -> Result<()> {
    reorder_heads(tensors, config, |row, half| row % half * 2 + row / half)
}

/// The inverse of [`split_rope_pairs`].
pub(crate) fn join_rope_pairs(tensors: &mut Tensors, config: &DecoderConfig) -> Result<()> {
    reorder_heads(tensors, config, |row, half| row % 2 * half + row / 2)
}

fn reorder_heads(
    tensors: &mut Tensors,
    config: &DecoderConfig,
    from: fn(usize, usize) -> usize,
) -> Result<()> {
    let Some(head_size) = config.attentions().next().map(|attention| attention.head_size) else {
        return Ok(());
    };
    tensors.update(|name, tensor| {
        let field = layer_field(name, LAYER).map_or("", |(_, field)| field);
        if !field.starts_with("self_attn.q_proj.") && !field.starts_with("self_attn.k_proj.") {
            return Ok(tensor);
        }
        let shape = tensor.shape();
        let whole_heads = shape.first().is_some_and(|rows| rows.is_multiple_of(head_size));
        ensure!(whole_heads, BadShape, "shape {shape:?} is not heads of {head_size} rows");
        Ok(tensor.gather_rows(move |row| row - row % head_size + from(row % head_size, head_size / 2)))
    })
}

/// The names of the queries' and the gate's weights, and of their biases, in each gated layer, with
/// the number and size of its heads.
fn gated_queries(config: &DecoderConfig) -> Vec<([String; 2], usize, usize)> {
    let mut found = Vec::new();
    for (index, layer) in config.layers.iter().enumerate() {
        if let Mixer::Attention(attention) = layer.mixer
            && attention.gated
        {
            for kind in ["weight", "bias"] {
                let names = ["q", "gate"].map(|part| format!("{LAYER}{index}.self_attn.{part}_proj.{kind}"));
                found.push((names, attention.heads, attention.head_size));
            }
        }
    }
    found
}

/// Files keep an attention gate inside `q_proj`: each head's queries, then that head's gate.
pub(crate) fn split_gates(tensors: &mut Tensors, config: &DecoderConfig) -> Result<()> {
    for (names, heads, size) in gated_queries(config) {
        let Some(packed) = tensors.remove(&names[0]) else { continue };
        let rows = heads.saturating_mul(size);
        packed.expect_rows(rows.saturating_mul(2)).map_err(|error| error.in_tensor(&names[0]))?;
        for (part, name) in names.into_iter().enumerate() {
            let from = move |row| (row / size * 2 + part) * size + row % size;
            tensors.add(name, packed.clone().pick_rows(rows, from))?;
        }
    }
    Ok(())
}

/// The inverse of [`split_gates`].
pub(crate) fn join_gates(tensors: &mut Tensors, config: &DecoderConfig) -> Result<()> {
    for ([query, gate], heads, size) in gated_queries(config) {
        let Some(gates) = tensors.remove(&gate) else { continue };
        let both = Tensor::concatenated(vec![tensors.take(&query)?, gates])?;
        let from = move |row| (row / size % 2 * heads + row / size / 2) * size + row % size;
        tensors.add(query, both.gather_rows(from))?;
    }
    Ok(())
}

/// What stands before an expert's number in each layer that has experts, and how many it has.
fn expert_layers(config: &DecoderConfig) -> impl Iterator<Item = (String, usize)> {
    config.layers.iter().enumerate().filter_map(|(index, layer)| match layer.feed_forward {
        FeedForward::Experts(experts) => Some((format!("{LAYER}{index}.mlp.experts."), experts.count)),
        FeedForward::Dense { .. } => None,
    })
}

/// Gives each expert its own matrices, where a file has them stacked as `mlp.experts.gate_proj.weight`
/// and the like, or with the gate above the up projection as `mlp.experts.gate_up_proj.weight`.
pub(crate) fn unstack_experts(tensors: &mut Tensors, config: &DecoderConfig) -> Result<()> {
    const STACKS: [(&str, &[&str]); 4] =
        [("gate", &["gate"]), ("up", &["up"]), ("down", &["down"]), ("gate_up", &["gate", "up"])];
    for (prefix, count) in expert_layers(config) {
        for (stack, parts) in STACKS {
            let name = format!("{prefix}{stack}_proj.weight");
            let Some(stacked) = tensors.remove(&name) else { continue };
            let shape = stacked.shape();
            let fits =
                matches!(*shape, [experts, rows, _] if experts == count && rows.is_multiple_of(parts.len()));
            ensure!(fits, BadShape, "tensor \"{name}\" has shape {shape:?}, which is not {count} experts");
            let rows = shape[1] / parts.len();
            let all_rows = stacked.reshaped(&[count * shape[1], shape[2]])?;
            for index in 0..count * parts.len() {
                let name =
                    format!("{prefix}{}.{}_proj.weight", index / parts.len(), parts[index % parts.len()]);
                tensors.add(name, all_rows.slice_rows(index * rows..(index + 1) * rows))?;
            }
        }
    }
    Ok(())
}

/// The inverse of [`unstack_experts`], with three stacks a layer.
pub(crate) fn stack_experts(tensors: &mut Tensors, config: &DecoderConfig) -> Result<()> {
    for (prefix, count) in expert_layers(config) {
        for part in ["gate", "up", "down"] {
            let experts =
                (0..count).map(|expert| tensors.take(&format!("{prefix}{expert}.{part}_proj.weight")));
            let experts = experts.collect::<Result<Vec<_>>>()?;
            let shape = [&[count], experts[0].shape()].concat();
            tensors.add(
                format!("{prefix}{part}_proj.weight"),
                Tensor::concatenated(experts)?.reshaped(&shape)?,
            )?;
        }
    }
    Ok(())
}

/// In a folder, neighbouring value heads of a DeltaNet share a key head. This deals them out, so that
/// value head `h` has key head `h % key_heads`. The shapes must have been checked.
pub(crate) fn deal_value_heads(tensors: &mut Tensors, config: &DecoderConfig) -> Result<()> {
    tensors.update(|name, tensor| {
        let Some((layer, field)) = layer_field(name, LAYER) else { return Ok(tensor) };
        let Some(Mixer::DeltaNet(delta)) = config.layers.get(layer).map(|layer| layer.mixer) else {
            return Ok(tensor);
        };
        let sharing = delta.value_heads / delta.key_heads;
        // A name such as `layers.01.` reads as this layer, but its shape was never checked.
        if sharing == 1 || name != format!("{LAYER}{layer}.{field}") {
            return Ok(tensor);
        }
        let head_from = move |head: usize| head % delta.key_heads * sharing + head / delta.key_heads;
        // Rows that follow `skipped` others, in heads of `size`.
        let rows_from = |skipped: usize, size: usize| {
            move |row: usize| {
                row.checked_sub(skipped)
                    .map_or(row, |row| skipped + head_from(row / size) * size + row % size)
            }
        };
        match field.strip_prefix("linear_attn.").unwrap_or_default() {
            "in_proj_qkv.weight" | "taps" => {
                Ok(tensor.gather_rows(rows_from(2 * delta.key_width(), delta.value_size)))
            }
            "in_proj_z.weight" => Ok(tensor.gather_rows(rows_from(0, delta.value_size))),
            "in_proj_a.weight" | "in_proj_b.weight" | "decay" | "dt_bias" => {
                Ok(tensor.gather_rows(head_from))
            }
            "out_proj.weight" => {
                let heads = delta.value_heads;
                let pieces = tensor.reshaped(&[config.width * heads, delta.value_size])?;
                pieces
                    .gather_rows(move |piece| piece - piece % heads + head_from(piece % heads))
                    .reshaped(tensor.shape())
            }
            _ => Ok(tensor),
        }
    })
}
