// What the recurrences of RWKV-5, 6 and 7 share. A workgroup takes one head of SIZE channels of one
// sequence through its tokens. A thread owns a value channel, and that channel's cell for every key,
// so no sum over keys crosses threads. The version supplies `advance`, `load_cells` and `store_cells`.

const QUADS = (SIZE + 3u) / 4u;
// Channels of each thread: more than one only in heads above 256.
const OWNED = (SIZE + THREADS - 1u) / THREADS;
// Whether the cells stay in registers between tokens. With more, drivers spill them anyway.
const RESIDENT = SIZE <= 64u;

struct Head {
    spans: u32,
    // The tokens of each sequence that this dispatch takes.
    first_token: u32,
    tokens: u32,
    stride: u32,
    output: u32,
    norm_weight: u32,
    norm_bias: u32,
    eps: f32,
}

@group(0) @binding(0) var<uniform> params: Params;
@group(1) @binding(0) var<storage, read_write> activations: array<f32>;
@group(2) @binding(0) var<storage, read> vectors: array<f32>;

// The token's values for each key, with zeros up to a whole quad.
var<workgroup> receptances: array<f32, 4u * QUADS>;
var<workgroup> decays: array<f32, 4u * QUADS>;
var<workgroup> keys: array<f32, 4u * QUADS>;

var<private> cells: array<vec4<f32>, select(1u, QUADS, RESIDENT)>;
// For each owned channel: what the token read from memory, and what is added to that after the norm.
var<private> readouts: array<f32, OWNED>;
var<private> additions: array<f32, OWNED>;

// One head of one sequence.
struct Place {
    // The first quad of the layer's memory.
    memory: u32,
    head: u32,
}

fn receptance_quad(i: u32) -> vec4<f32> {
    return vec4(receptances[4u * i], receptances[4u * i + 1u], receptances[4u * i + 2u], receptances[4u * i + 3u]);
}

fn decay_quad(i: u32) -> vec4<f32> {
    return vec4(decays[4u * i], decays[4u * i + 1u], decays[4u * i + 2u], decays[4u * i + 3u]);
}

fn key_quad(i: u32) -> vec4<f32> {
    return vec4(keys[4u * i], keys[4u * i + 1u], keys[4u * i + 2u], keys[4u * i + 3u]);
}

// A value channel's cells for 4 keys.
fn recall(place: Place, value: u32, quad: u32) -> vec4<f32> {
    if RESIDENT {
        return cells[quad];
    }
    return load_cells(place, value, quad);
}

fn remember(place: Place, value: u32, quad: u32, updated: vec4<f32>) {
    if RESIDENT {
        cells[quad] = updated;
    } else {
        store_cells(place, value, quad, updated);
    }
}

// The mean over the head of its readouts less `centre`, or of their squares.
fn average(thread: Thread, centre: f32, squared: bool) -> f32 {
    var sum = 0.0;
    for (var i = 0u; i < OWNED; i++) {
        if i * THREADS + thread.index < SIZE {
            let x = readouts[i] - centre;
            sum += select(x, x * x, squared);
        }
    }
    return workgroup_sum(thread, vec4(sum, 0.0, 0.0, 0.0)).x / f32(SIZE);
}

fn write_normalized(thread: Thread, head: u32, row: u32) {
    var mean = 0.0;
    if params.head.norm_bias != NONE {
        mean = average(thread, 0.0, false);
    }
    let scale = inverseSqrt(average(thread, mean, true) + params.head.eps);
    for (var i = 0u; i < OWNED; i++) {
        if i * THREADS + thread.index < SIZE {
            let channel = head * SIZE + i * THREADS + thread.index;
            var value = (readouts[i] - mean) * scale * vectors[params.head.norm_weight + channel];
            if params.head.norm_bias != NONE {
                value += vectors[params.head.norm_bias + channel];
            }
            activations[params.head.output + row * params.head.stride + channel] = value + additions[i];
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let span = read_span(params.head.spans, id.y);
    // The memory follows the two last inputs.
    let place = Place(span.memory + params.head.stride / 2u, id.x);
    if thread.index < 4u * QUADS - SIZE {
        clear_key(SIZE + thread.index);
    }
    if RESIDENT && thread.index < SIZE {
        for (var quad = 0u; quad < QUADS; quad++) {
            cells[quad] = load_cells(place, thread.index, quad);
        }
    }
    let first = span.first + params.head.first_token;
    for (var row = first; row < min(first + params.head.tokens, span.end); row++) {
        advance(thread, place, row * params.head.stride + id.x * SIZE);
        write_normalized(thread, id.x, row);
    }
    if RESIDENT && thread.index < SIZE {
        for (var quad = 0u; quad < QUADS; quad++) {
            store_cells(place, thread.index, quad, cells[quad]);
        }
    }
}
