// The product for decoding, which memory limits. A workgroup streams one band for TOKENS tokens.
// Neighbouring threads load neighbouring 16 bytes, each has 4 rows' loads in flight, and an input
// is loaded once for those 4. Workgroups that share a band are launched together, to meet in cache.

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) id: vec3<u32>) {
    let group = id.z * FOLD + id.y;
    if group >= params.groups {
        return;
    }
    let projection = projection_of(group);
    let band = group - projection.first_group;
    let start = projection.weights + band * projection.band_len;
    let first_token = id.x * TOKENS;

    var sums: array<vec4<f32>, TOKENS>;
    for (var step = thread.index; step < projection.steps; step += THREADS) {
        let block = load_block(start, step, projection.steps);
        for (var i = 0u; i < TOKENS; i++) {
            let input = projection.input + min(first_token + i, params.tokens - 1u) * projection.input_stride;
            sums[i] = accumulate(sums[i], block, load_inputs(input, step, projection.steps));
        }
    }

    var own = vec4(0.0);
    for (var i = 0u; i < TOKENS; i++) {
        own = select(own, workgroup_sum(thread, sums[i]), thread.index == i);
    }
    if thread.index < TOKENS && first_token + thread.index < params.tokens {
        store(projection, first_token + thread.index, band, own);
    }
}
