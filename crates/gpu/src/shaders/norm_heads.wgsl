// Replaces each head of a row with its RMS norm. A workgroup takes a head.

struct Params {
    values: u32,
    stride: u32,
    size: u32,
    weight: u32,
    eps: f32,
}

@group(0) @binding(0) var<uniform> params: Params;
@group(1) @binding(0) var<storage, read_write> activations: array<f32>;
@group(2) @binding(0) var<storage, read> vectors: array<f32>;

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let start = params.values + id.y * params.stride + id.x * params.size;
    var squares = 0.0;
    for (var channel = thread.index; channel < params.size; channel += THREADS) {
        squares += activations[start + channel] * activations[start + channel];
    }
    squares = workgroup_sum(thread, vec4(squares, 0.0, 0.0, 0.0)).x;
    let scale = inverseSqrt(squares / f32(params.size) + params.eps);
    for (var channel = thread.index; channel < params.size; channel += THREADS) {
        activations[start + channel] *= scale * vectors[params.weight + channel];
    }
}
