// Multiplies each row by its own small matrix. A thread writes one value.

struct Params {
    input: u32,
    input_stride: u32,
    inputs: u32,
    matrices: u32,
    matrix_stride: u32,
    output: u32,
    output_stride: u32,
    outputs: u32,
}

@group(0) @binding(0) var<uniform> params: Params;
@group(1) @binding(0) var<storage, read_write> activations: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < params.outputs {
        let input = params.input + id.y * params.input_stride;
        let column = params.matrices + id.y * params.matrix_stride + id.x;
        var sum = 0.0;
        for (var i = 0u; i < params.inputs; i++) {
            sum += activations[input + i] * activations[column + i * params.outputs];
        }
        activations[params.output + id.y * params.output_stride + id.x] = sum;
    }
}
