// Copies chosen rows. A thread copies a quad.

struct Params {
    rows: u32,
    input: u32,
    output: u32,
    stride: u32,
}

@group(0) @binding(0) var<uniform> params: Params;
@group(1) @binding(0) var<storage, read_write> activations: array<vec4<u32>>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < params.stride {
        let source = params.input + tables[params.rows + id.y] * params.stride;
        activations[params.output + id.y * params.stride + id.x] = activations[source + id.x];
    }
}
