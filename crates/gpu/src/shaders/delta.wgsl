// Gated DeltaNet's recurrence. A workgroup takes one head of one sequence through its tokens. The head's
// memory is `[key][value]`, KEYS by SIZE. A thread owns a value channel, so no sum over keys crosses threads.

// Channels of each thread: more than one only in heads above 256.
const OWNED = (SIZE + THREADS - 1u) / THREADS;

struct Params {
    spans: u32,
    // The tokens of each sequence that this dispatch takes.
    first_token: u32,
    tokens: u32,
    output: u32,
    output_stride: u32,
    qkv: u32,
    qkv_stride: u32,
    rate: u32,
    time_step: u32,
    rate_stride: u32,
    decay: u32,
    key_heads: u32,
    // Where the memory starts in the slot.
    memory: u32,
    norm_weight: u32,
    eps: f32,
}

@group(0) @binding(0) var<uniform> params: Params;
@group(1) @binding(0) var<storage, read_write> activations: array<f32>;
@group(2) @binding(0) var<storage, read> vectors: array<f32>;
@group(3) @binding(0) var<storage, read_write> states: array<f32>;

// The token's query and key, before they are scaled.
var<workgroup> queries: array<f32, KEYS>;
var<workgroup> keys: array<f32, KEYS>;

// ln(1 + eˣ). A device's logarithm is poor near 1, so a small eˣ takes the series.
fn softplus(x: f32) -> f32 {
    let small = exp(-min(abs(x), 87.0));
    let series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * 0.25)));
    return max(x, 0.0) + select(log(1.0 + small), series, small < 0.03);
}

fn advance(thread: Thread, memory: u32, head: u32, row: u32) {
    let start = params.qkv + row * params.qkv_stride;
    let key_width = params.key_heads * KEYS;
    let query_start = start + head % params.key_heads * KEYS;
    var squares = vec4(0.0);
    for (var i = thread.index; i < KEYS; i += THREADS) {
        let query = activations[query_start + i];
        let key = activations[query_start + key_width + i];
        queries[i] = query;
        keys[i] = key;
        squares += vec4(query * query, key * key, 0.0, 0.0);
    }
    let scales = inverseSqrt(workgroup_sum(thread, squares) + 1e-6);
    let query_scale = scales.x * inverseSqrt(f32(KEYS));
    let key_scale = scales.y;
    let at = row * params.rate_stride + head;
    let decay = exp(max(vectors[params.decay + head] * softplus(activations[params.time_step + at]), -200.0));
    let rate = activations[params.rate + at];

    var readouts: array<f32, OWNED>;
    var total = 0.0;
    for (var own = 0u; own < OWNED; own++) {
        let value = own * THREADS + thread.index;
        if value < SIZE {
            var recalled = 0.0;
            for (var i = 0u; i < KEYS; i++) {
                recalled += states[memory + i * SIZE + value] * keys[i];
            }
            let wanted = activations[start + 2u * key_width + head * SIZE + value];
            let change = rate * (wanted - decay * key_scale * recalled) * key_scale;
            var read = 0.0;
            for (var i = 0u; i < KEYS; i++) {
                let updated = decay * states[memory + i * SIZE + value] + keys[i] * change;
                states[memory + i * SIZE + value] = updated;
                read += updated * queries[i];
            }
            readouts[own] = read * query_scale;
            total += readouts[own] * readouts[own];
        }
    }

    let scale = inverseSqrt(workgroup_sum(thread, vec4(total, 0.0, 0.0, 0.0)).x / f32(SIZE) + params.eps);
    for (var own = 0u; own < OWNED; own++) {
        let value = own * THREADS + thread.index;
        if value < SIZE {
            let result = readouts[own] * scale * vectors[params.norm_weight + value];
            activations[params.output + row * params.output_stride + head * SIZE + value] = result;
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let span = read_span(params.spans, id.y);
    let memory = 4u * span.memory + params.memory + id.x * KEYS * SIZE;
    let first = span.first + params.first_token;
    for (var row = first; row < min(first + params.tokens, span.end); row++) {
        advance(thread, memory, id.x, row);
    }
}
