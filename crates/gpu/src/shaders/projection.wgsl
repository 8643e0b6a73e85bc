// What both product kernels share: a dispatch's list of projections, and what follows a sum.

// Some bands of one matrix, and their part of the output. Offsets count quads.
struct Projection {
    // Its workgroups among those of the dispatch.
    first_group: u32,
    end_group: u32,
    weights: u32,
    band_len: u32,
    bands: u32,
    steps: u32,
    input: u32,
    input_stride: u32,
    output: u32,
    output_stride: u32,
    bias: u32,
    gate: u32,
    activation: u32,
    accumulates: u32,
    padding: vec2<u32>,
}

struct Params {
    tokens: u32,
    groups: u32,
    padding: vec2<u32>,
    projections: array<Projection, 8>,
}

@group(0) @binding(0) var<uniform> params: Params;
// Integers, because quantized inputs lie here too, and a float load may change a NaN's bits.
@group(1) @binding(0) var<storage, read_write> activations: array<vec4<u32>>;
@group(2) @binding(0) var<storage, read> vectors: array<vec4<f32>>;

fn projection_of(group: u32) -> Projection {
    var index = 0u;
    while index < 7u && group >= params.projections[index].end_group {
        index++;
    }
    return params.projections[index];
}

fn store(projection: Projection, token: u32, band: u32, sum: vec4<f32>) {
    let at = token * projection.output_stride + band;
    var value = sum;
    if projection.bias != NONE {
        value += vectors[projection.bias + band];
    }
    value = activate(projection.activation, value);
    if projection.gate != NONE {
        value *= bitcast<vec4<f32>>(activations[projection.gate + at]);
    }
    if projection.accumulates != 0u {
        value += bitcast<vec4<f32>>(activations[projection.output + at]);
    }
    activations[projection.output + at] = bitcast<vec4<u32>>(value);
}
