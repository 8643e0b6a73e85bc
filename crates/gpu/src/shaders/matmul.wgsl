// The product for prompts and large batches, which arithmetic limits. A workgroup unpacks 4 steps of
// 16 bands and of 64 tokens into workgroup memory. Each thread sums one band for 8 tokens.

const BANDS = 16u;
const TOKENS = 64u;
const STEPS = 4u;
const THREADS = 128u;

var<workgroup> blocks: array<Block, STEPS * BANDS>;
var<workgroup> inputs: array<Inputs, STEPS * TOKENS>;

fn accumulate_four(sums: mat4x4<f32>, block: Block, at: u32) -> mat4x4<f32> {
    return mat4x4(
        accumulate(sums[0], block, inputs[at]),
        accumulate(sums[1], block, inputs[at + 1u]),
        accumulate(sums[2], block, inputs[at + 2u]),
        accumulate(sums[3], block, inputs[at + 3u]),
    );
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) id: vec3<u32>) {
    let group = id.z * FOLD + id.y;
    if group >= params.groups {
        return;
    }
    let projection = projection_of(group);
    let first_band = (group - projection.first_group) * BANDS;
    let first_token = id.x * TOKENS;
    let own_band = index % BANDS;
    let own_tokens = index / BANDS * 8u;
    let is_needed = first_band + own_band < projection.bands && first_token + own_tokens < params.tokens;

    var low = mat4x4<f32>();
    var high = mat4x4<f32>();
    for (var first_step = 0u; first_step < projection.steps; first_step += STEPS) {
        // Neighbouring threads load neighbouring steps. Past an edge, the last one is loaded again.
        let slot = index % STEPS;
        let step = min(first_step + slot, projection.steps - 1u);
        if index < STEPS * BANDS {
            let band = min(first_band + index / STEPS, projection.bands - 1u);
            let start = projection.weights + band * projection.band_len;
            blocks[slot * BANDS + index / STEPS] = load_block(start, step, projection.steps);
        }
        for (var i = 0u; i < TOKENS; i += THREADS / STEPS) {
            let token = i + index / STEPS;
            let start = projection.input + min(first_token + token, params.tokens - 1u) * projection.input_stride;
            inputs[slot * TOKENS + token] = load_inputs(start, step, projection.steps);
        }
        workgroupBarrier();
        if is_needed {
            for (var i = 0u; i < min(STEPS, projection.steps - first_step); i++) {
                let block = blocks[i * BANDS + own_band];
                low = accumulate_four(low, block, i * TOKENS + own_tokens);
                high = accumulate_four(high, block, i * TOKENS + own_tokens + 4u);
            }
        }
        workgroupBarrier();
    }

    if is_needed {
        // The sums move up one place at a time, since indexing them would take them out of registers.
        let token = first_token + own_tokens;
        for (var i = token; i < min(token + 8u, params.tokens); i++) {
            store(projection, i, first_band + own_band, low[0]);
            low = mat4x4(low[1], low[2], low[3], high[0]);
            high = mat4x4(high[1], high[2], high[3], high[3]);
        }
    }
}
