// Causal attention with a running softmax. A workgroup takes 4 queries that share a key head, one in
// each lane of its vectors, over one part of the context. A sequence's queries for a key head are
// numbered `token · group + member`. With several parts, merge.wgsl joins their results.

const LOWEST = -1e30;
// In the weighted sum of values, this many threads share each chunk.
const TEAM = THREADS / CHUNKS;

struct Params {
    spans: u32,
    heads: u32,
    rotations: u32,
    // Pairs of a head's channels that turn.
    pairs: u32,
    // Query heads for each key head.
    group: u32,
    query: u32,
    stride: u32,
    part_len: u32,
    rows: u32,
    // `[part][row][channel]`.
    output: u32,
    // Each softmax's largest score and its denominator, `[part][row][head][2]`; or NONE.
    softmaxes: u32,
    scale: f32,
    // How many tokens a query sees, or NONE.
    window: u32,
}

var<workgroup> queries: array<vec4<f32>, 8u * CHUNKS>;
var<workgroup> shares: array<vec4<f32>, THREADS>;
// `[member of the team][channel]`.
var<workgroup> sums: array<vec4<f32>, 8u * THREADS>;

fn load_chunk(at: u32) -> Chunk {
    let words = states[at];
    if EXACT {
        return Chunk(bitcast<vec4<f32>>(words), bitcast<vec4<f32>>(states[at + 1u]));
    }
    return Chunk(
        vec4(unpack2x16float(words.x), unpack2x16float(words.y)),
        vec4(unpack2x16float(words.z), unpack2x16float(words.w)),
    );
}

fn query_dots(channel: u32, key: vec4<f32>) -> vec4<f32> {
    return mat4x4(queries[channel], queries[channel + 1u], queries[channel + 2u], queries[channel + 3u]) * key;
}

fn weighted(share: vec4<f32>, values: vec4<f32>) -> mat4x4<f32> {
    return mat4x4(share * values.x, share * values.y, share * values.z, share * values.w);
}

fn rescaled(sum: mat4x4<f32>, by: vec4<f32>) -> mat4x4<f32> {
    return mat4x4(sum[0] * by, sum[1] * by, sum[2] * by, sum[3] * by);
}

fn share_sums(at: u32, sum: mat4x4<f32>) {
    sums[at] = sum[0];
    sums[at + 1u] = sum[1];
    sums[at + 2u] = sum[2];
    sums[at + 3u] = sum[3];
}

fn fade(exponent: vec4<f32>) -> vec4<f32> {
    return exp(max(exponent, vec4(-200.0)));
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let span = read_span(params.spans, id.y);
    // Lanes past the sequence's last query repeat it.
    let count = min(4u, (span.end - span.first) * params.group - span.item);
    let items = span.item + min(vec4(0u, 1u, 2u, 3u), vec4(count - 1u));
    let rows = span.first + items / params.group;
    let heads = id.x * params.group + items % params.group;
    let positions = span.position + items / params.group;

    for (var channel = thread.index; channel < 8u * CHUNKS; channel += THREADS) {
        var query = vec4(0.0);
        if channel < SIZE {
            let starts = params.query + rows * params.stride + heads * SIZE;
            query = vec4(
                rotated(starts.x, rows.x, channel),
                rotated(starts.y, rows.y, channel),
                rotated(starts.z, rows.z, channel),
                rotated(starts.w, rows.w, channel),
            );
        }
        queries[channel] = query * params.scale;
    }
    workgroupBarrier();

    let own_chunk = thread.index % CHUNKS;
    let member = thread.index / CHUNKS;
    var top = vec4(LOWEST);
    var total = vec4(0.0);
    var first_sum = mat4x4<f32>();
    var second_sum = mat4x4<f32>();
    let firsts = positions + 1u - min(positions + 1u, vec4(params.window));
    let start = firsts.x + id.z * params.part_len;
    let end = min(start + params.part_len, positions.w + 1u);
    for (var tile = start; tile < end; tile += THREADS) {
        // Each thread scores one key.
        let position = tile + thread.index;
        var score = vec4(0.0);
        if position < end {
            for (var chunk = 0u; chunk < CHUNKS; chunk++) {
                let key = load_chunk(chunk_index(span, position, id.x, chunk));
                score += query_dots(8u * chunk, key.first) + query_dots(8u * chunk + 4u, key.second);
            }
        }
        let is_seen = (firsts <= vec4(position)) & (vec4(position) < min(positions + 1u, vec4(end)));
        let raised = max(top, workgroup_max(thread, select(vec4(LOWEST), score, is_seen)));
        let share = select(vec4(0.0), fade(score - raised), is_seen);
        let kept = fade(top - raised);
        top = raised;
        total = total * kept + share;
        shares[thread.index] = share;
        workgroupBarrier();

        first_sum = rescaled(first_sum, kept);
        second_sum = rescaled(second_sum, kept);
        if member < TEAM {
            for (var i = member; i < min(THREADS, end - tile); i += TEAM) {
                let value = load_chunk(chunk_index(span, tile + i, params.heads + id.x, own_chunk));
                first_sum += weighted(shares[i], value.first);
                second_sum += weighted(shares[i], value.second);
            }
        }
    }

    share_sums(8u * thread.index, first_sum);
    share_sums(8u * thread.index + 4u, second_sum);
    total = workgroup_sum(thread, total);
    let slots = id.z * params.rows + rows;
    for (var channel = thread.index; channel < SIZE; channel += THREADS) {
        var sum = vec4(0.0);
        for (var i = 0u; i < TEAM; i++) {
            sum += sums[i * 8u * CHUNKS + channel];
        }
        // The total is at least about 1, unless the query sees nothing of this part.
        sum /= max(total, vec4(0.5));
        for (var lane = 0u; lane < count; lane++) {
            activations[params.output + slots[lane] * params.stride + heads[lane] * SIZE + channel] = sum[lane];
        }
    }
    if params.softmaxes != NONE && thread.index < count {
        let at = params.softmaxes + 2u * (slots * params.heads * params.group + heads)[thread.index];
        activations[at] = top[thread.index];
        activations[at + 1u] = total[thread.index];
    }
}
