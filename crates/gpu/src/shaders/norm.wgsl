// Layer and RMS normalisation, stored, added, or stored with the token shift. A workgroup takes a row.

struct Params {
    input: u32,
    output: u32,
    width: u32,
    weight: u32,
    bias: u32,
    eps: f32,
    // The rest is for the shift: its output, and where a state keeps the sublayer's last input.
    previous: u32,
    slot: u32,
    spans: u32,
}

@group(0) @binding(0) var<uniform> params: Params;
@group(1) @binding(0) var<storage, read_write> activations: array<vec4<f32>>;
@group(2) @binding(0) var<storage, read> vectors: array<vec4<f32>>;
@group(3) @binding(0) var<storage, read_write> states: array<vec4<f32>>;

struct Moments {
    mean: f32,
    scale: f32,
}

fn stride() -> u32 {
    return (params.width + 3u) / 4u;
}

// The mean over a row of its values less `centre`, or of their squares.
fn average(thread: Thread, row: u32, centre: f32, squared: bool) -> f32 {
    var sum = vec4(0.0);
    for (var quad = thread.index; quad < stride(); quad += THREADS) {
        let x = without_padding(activations[params.input + row * stride() + quad] - centre, quad, params.width);
        sum += select(x, x * x, squared);
    }
    return workgroup_sum(thread, vec4(dot(sum, vec4(1.0)), 0.0, 0.0, 0.0)).x / f32(params.width);
}

fn moments_of(thread: Thread, row: u32) -> Moments {
    var mean = 0.0;
    if params.bias != NONE {
        mean = average(thread, row, 0.0, false);
    }
    return Moments(mean, inverseSqrt(average(thread, row, mean, true) + params.eps));
}

fn normalized(moments: Moments, row: u32, quad: u32) -> vec4<f32> {
    let at = row * stride() + quad;
    var value = (activations[params.input + at] - moments.mean) * moments.scale * vectors[params.weight + quad];
    if params.bias != NONE {
        value += vectors[params.bias + quad];
    }
    return value;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let moments = moments_of(thread, id.y);
    for (var quad = thread.index; quad < stride(); quad += THREADS) {
        activations[params.output + id.y * stride() + quad] = normalized(moments, id.y, quad);
    }
}

@compute @workgroup_size(THREADS)
fn add(thread: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let moments = moments_of(thread, id.y);
    for (var quad = thread.index; quad < stride(); quad += THREADS) {
        activations[params.output + id.y * stride() + quad] += normalized(moments, id.y, quad);
    }
}

// Only the workgroup of a sequence's last row touches the state, so reading it cannot race with writing.
@compute @workgroup_size(THREADS)
fn shift(thread: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let span = read_span(params.spans, id.y);
    let row = span.first + span.item;
    let moments = moments_of(thread, row);
    for (var quad = thread.index; quad < stride(); quad += THREADS) {
        let value = normalized(moments, row, quad);
        activations[params.output + row * stride() + quad] = value;
        if row + 1u < span.end {
            activations[params.previous + (row + 1u) * stride() + quad] = value;
        } else {
            let remembered = span.memory + params.slot + quad;
            activations[params.previous + span.first * stride() + quad] = states[remembered];
            states[remembered] = value;
        }
    }
}
