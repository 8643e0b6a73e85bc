// RWKV-4's recurrence. A thread takes 4 channels of one sequence through its tokens. The sums are
// kept as `e^exponent · sum`, so that no exponential overflows.

struct Params {
    spans: u32,
    // The tokens of each sequence that this dispatch takes.
    first_token: u32,
    tokens: u32,
    stride: u32,
    output: u32,
    key: u32,
    value: u32,
    decay: u32,
    bonus: u32,
}

@group(0) @binding(0) var<uniform> params: Params;
@group(1) @binding(0) var<storage, read_write> activations: array<vec4<f32>>;
@group(2) @binding(0) var<storage, read> vectors: array<vec4<f32>>;
@group(3) @binding(0) var<storage, read_write> states: array<vec4<f32>>;

// The empty state's exponent is −1e30, which is far outside the range that drivers test.
fn fade(exponent: vec4<f32>) -> vec4<f32> {
    return exp(max(exponent, vec4(-200.0)));
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= params.stride {
        return;
    }
    let span = read_span(params.spans, id.y);
    let memory = span.memory + 2u * params.stride + id.x;
    var numerator = states[memory];
    var denominator = states[memory + params.stride];
    var exponent = states[memory + 2u * params.stride];
    let decay = vectors[params.decay + id.x];
    let bonus = vectors[params.bonus + id.x];

    let first = span.first + params.first_token;
    for (var row = first; row < min(first + params.tokens, span.end); row++) {
        let at = row * params.stride + id.x;
        let key = activations[params.key + at];
        let value = activations[params.value + at];

        var top = max(exponent, key + bonus);
        var past = fade(exponent - top);
        var present = fade(key + bonus - top);
        activations[params.output + at] = (past * numerator + present * value) / (past * denominator + present);

        top = max(exponent + decay, key);
        past = fade(exponent + decay - top);
        present = fade(key - top);
        numerator = past * numerator + present * value;
        denominator = past * denominator + present;
        exponent = top;
    }
    states[memory] = numerator;
    states[memory + params.stride] = denominator;
    states[memory + 2u * params.stride] = exponent;
}
