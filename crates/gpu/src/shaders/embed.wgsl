// Looks up the rows of one piece of a matrix. A thread writes a quad.

struct Params {
    tokens: u32,
    weights: u32,
    band_len: u32,
    first_band: u32,
    bands: u32,
    steps: u32,
    output: u32,
    stride: u32,
}

@group(0) @binding(0) var<uniform> params: Params;
@group(1) @binding(0) var<storage, read_write> activations: array<vec4<u32>>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let token = tables[params.tokens + id.y];
    // A band before the piece wraps round to one after it.
    let band = token / 4u - params.first_band;
    if id.x < params.stride && band < params.bands {
        let start = params.weights + band * params.band_len;
        let values = load_values(start, token % 4u, id.x / STEP_QUADS, params.steps, id.x % STEP_QUADS);
        activations[params.output + id.y * params.stride + id.x] = bitcast<vec4<u32>>(values);
    }
}
