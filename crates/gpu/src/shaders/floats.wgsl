// Matrices of F32, F16 or BF16, as FORMAT says. A step is 8 columns; see layout.rs.

const F32 = 0u;
const F16 = 1u;
const STEP_QUADS = 2u;

@group(3) @binding(0) var<storage, read> weights: array<vec4<u32>>;

// One step of a band's 4 rows: a vector for each column, with a lane for each row.
struct Block {
    first: mat4x4<f32>,
    second: mat4x4<f32>,
    // An odd number of quads spreads an array of these over the banks of workgroup memory.
    padding: vec4<f32>,
}

// One step of one row.
struct Inputs {
    first: vec4<f32>,
    second: vec4<f32>,
}

fn widen(pairs: vec2<u32>) -> vec4<f32> {
    if FORMAT == F16 {
        return vec4(unpack2x16float(pairs.x), unpack2x16float(pairs.y));
    }
    return bitcast<vec4<f32>>((pairs.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
}

fn load_row(band: u32, row: u32, step: u32, steps: u32) -> Inputs {
    let index = row * steps + step;
    if FORMAT == F32 {
        let at = band + 2u * index;
        return Inputs(bitcast<vec4<f32>>(weights[at]), bitcast<vec4<f32>>(weights[at + 1u]));
    }
    let pairs = weights[band + index];
    return Inputs(widen(pairs.xy), widen(pairs.zw));
}

fn load_block(band: u32, step: u32, steps: u32) -> Block {
    let a = load_row(band, 0u, step, steps);
    let b = load_row(band, 1u, step, steps);
    let c = load_row(band, 2u, step, steps);
    let d = load_row(band, 3u, step, steps);
    return Block(
        transpose(mat4x4(a.first, b.first, c.first, d.first)),
        transpose(mat4x4(a.second, b.second, c.second, d.second)),
        vec4(0.0),
    );
}

fn load_inputs(start: u32, step: u32, steps: u32) -> Inputs {
    let at = start + 2u * step;
    return Inputs(bitcast<vec4<f32>>(activations[at]), bitcast<vec4<f32>>(activations[at + 1u]));
}

fn add_columns(sum: vec4<f32>, columns: mat4x4<f32>, x: vec4<f32>) -> vec4<f32> {
    return sum + columns[0] * x.x + columns[1] * x.y + columns[2] * x.z + columns[3] * x.w;
}

fn accumulate(sum: vec4<f32>, block: Block, x: Inputs) -> vec4<f32> {
    return add_columns(add_columns(sum, block.first, x.first), block.second, x.second);
}

// Quad `quad` of one step of one row.
fn load_values(band: u32, row: u32, step: u32, steps: u32, quad: u32) -> vec4<f32> {
    let values = load_row(band, row, step, steps);
    return select(values.first, values.second, quad == 1u);
}
