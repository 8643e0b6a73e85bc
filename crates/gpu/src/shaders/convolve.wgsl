// A short causal convolution. A thread takes one channel of one sequence through its tokens, and moves
// the slot's earlier inputs up by one for each.

struct Params {
    spans: u32,
    // The tokens of each sequence that this dispatch takes.
    first_token: u32,
    tokens: u32,
    width: u32,
    stride: u32,
    // Rows of earlier inputs.
    inputs: u32,
    activation: u32,
    output: u32,
    input: u32,
    times: u32,
    taps: u32,
}

@group(0) @binding(0) var<uniform> params: Params;
@group(1) @binding(0) var<storage, read_write> activations: array<f32>;
@group(2) @binding(0) var<storage, read> vectors: array<f32>;
@group(3) @binding(0) var<storage, read_write> states: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= params.width {
        return;
    }
    let span = read_span(params.spans, id.y);
    let first = span.first + params.first_token;
    for (var row = first; row < min(first + params.tokens, span.end); row++) {
        let at = row * params.stride + id.x;
        var passing = activations[params.input + at];
        if params.times != NONE {
            passing *= activations[params.times + at];
        }
        var sum = passing * vectors[params.taps + params.inputs * params.width + id.x];
        for (var age = 1u; age <= params.inputs; age++) {
            let tap = params.inputs - age;
            let cell = 4u * span.memory + tap * params.stride + id.x;
            let earlier = states[cell];
            sum += earlier * vectors[params.taps + tap * params.width + id.x];
            states[cell] = passing;
            passing = earlier;
        }
        activations[params.output + at] = activate(params.activation, vec4(sum)).x;
    }
}
