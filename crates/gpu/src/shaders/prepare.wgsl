// Computes the inputs of a group of projections, in the form that their matrices take: floats padded
// with zeros to whole steps, or three planes with a quad for each run of 32: the first 16 codes, the
// other 16, and the run's totals.

const PRODUCT = 1u;
const MIX = 2u;

struct Job {
    form: u32,
    is_rounded: u32,
    width: u32,
    first: u32,
    second: u32,
    share: u32,
    offset: u32,
    output: u32,
}

struct Params {
    jobs: array<Job, 8>,
}

@group(0) @binding(0) var<uniform> params: Params;
@group(1) @binding(0) var<storage, read_write> activations: array<vec4<u32>>;
@group(2) @binding(0) var<storage, read> vectors: array<vec4<f32>>;

var<workgroup> quads: array<vec4<f32>, 64>;

fn load(at: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(activations[at]);
}

fn input(job: Job, row: u32, quad: u32) -> vec4<f32> {
    let stride = (job.width + 3u) / 4u;
    if quad >= stride {
        return vec4(0.0);
    }
    let at = row * stride + quad;
    var value = load(job.first + at);
    if job.form == PRODUCT {
        value *= load(job.second + at);
    } else if job.form == MIX {
        var share = vectors[job.share + quad];
        if job.offset != NONE {
            share += load(job.offset + at);
        }
        value += share * (load(job.second + at) - value);
    }
    return without_padding(value, quad, job.width);
}

fn pack(codes: vec4<f32>) -> u32 {
    let bytes = (bitcast<vec4<u32>>(vec4<i32>(codes)) & vec4(255u)) << vec4(0u, 8u, 16u, 24u);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

// Rounds 16 values and stores their codes at `at`. Returns the sum of the codes.
fn round_half(first: u32, inverse: f32, at: u32) -> f32 {
    let a = round(quads[first] * inverse);
    let b = round(quads[first + 1u] * inverse);
    let c = round(quads[first + 2u] * inverse);
    let d = round(quads[first + 3u] * inverse);
    activations[at] = vec4(pack(a), pack(b), pack(c), pack(d));
    return dot(a + b + c + d, vec4(1.0));
}

fn round_run(first: u32, at: u32, runs: u32) {
    var sizes = vec4(0.0);
    for (var i = 0u; i < 8u; i++) {
        sizes = max(sizes, abs(quads[first + i]));
    }
    let largest = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
    // Below this, 127 / largest overflows; such a run counts as zero.
    let inverse = select(0.0, 127.0 / max(largest, 1e-36), largest > 1e-36);
    let low = round_half(first, inverse, at);
    let high = round_half(first + 4u, inverse, at + runs);
    let scale = largest * (1.0 / 127.0);
    activations[at + 2u * runs] = bitcast<vec4<u32>>(vec4(scale, low, high, scale * (low + high)));
}

@compute @workgroup_size(64)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) id: vec3<u32>) {
    let job = params.jobs[id.z];
    let quad = id.x * 64u + index;
    let value = input(job, id.y, quad);
    quads[index] = value;
    workgroupBarrier();
    if job.is_rounded != 0u {
        let runs = job.width / 32u;
        let run = id.x * 8u + index;
        if index < 8u && run < runs {
            round_run(8u * index, job.output + id.y * 3u * runs + run, runs);
        }
    } else {
        let stride = (job.width + 7u) / 8u * 2u;
        if quad < stride {
            activations[job.output + id.y * stride + quad] = bitcast<vec4<u32>>(value);
        }
    }
}
