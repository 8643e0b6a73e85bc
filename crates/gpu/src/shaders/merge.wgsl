// Joins attention over several parts of a context, from attend.wgsl. A thread writes one value.

struct Params {
    parts: u32,
    rows: u32,
    heads: u32,
    size: u32,
    stride: u32,
    input: u32,
    softmaxes: u32,
    output: u32,
}

@group(0) @binding(0) var<uniform> params: Params;
@group(1) @binding(0) var<storage, read_write> activations: array<f32>;

fn softmax_of(slot: u32, channel: u32) -> u32 {
    return params.softmaxes + 2u * (slot * params.heads + channel / params.size);
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= params.heads * params.size {
        return;
    }
    var top = activations[softmax_of(id.y, id.x)];
    for (var part = 1u; part < params.parts; part++) {
        top = max(top, activations[softmax_of(part * params.rows + id.y, id.x)]);
    }
    var sum = 0.0;
    var total = 0.0;
    for (var part = 0u; part < params.parts; part++) {
        let slot = part * params.rows + id.y;
        let softmax = softmax_of(slot, id.x);
        let share = activations[softmax + 1u] * exp(max(activations[softmax] - top, -200.0));
        sum += share * activations[params.input + slot * params.stride + id.x];
        total += share;
    }
    activations[params.output + id.y * params.stride + id.x] = sum / total;
}
