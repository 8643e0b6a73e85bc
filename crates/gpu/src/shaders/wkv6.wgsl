// The recurrence of RWKV-5 and 6, within head.wgsl. Its memory is `[head][key][value]`.

struct Params {
    head: Head,
    receptance: u32,
    key: u32,
    value: u32,
    decay: u32,
    // Whether `decay` is among the vectors, and the same for every token.
    decay_is_fixed: u32,
    bonus: u32,
}

@group(3) @binding(0) var<storage, read_write> states: array<f32>;

fn cell_index(place: Place, value: u32, key: u32) -> u32 {
    return 4u * place.memory + (place.head * SIZE + key) * SIZE + value;
}

fn load_cell(place: Place, value: u32, key: u32) -> f32 {
    if SIZE % 4u != 0u && key >= SIZE {
        return 0.0;
    }
    return states[cell_index(place, value, key)];
}

fn store_cell(place: Place, value: u32, key: u32, cell: f32) {
    if SIZE % 4u == 0u || key < SIZE {
        states[cell_index(place, value, key)] = cell;
    }
}

fn load_cells(place: Place, value: u32, quad: u32) -> vec4<f32> {
    return vec4(
        load_cell(place, value, 4u * quad),
        load_cell(place, value, 4u * quad + 1u),
        load_cell(place, value, 4u * quad + 2u),
        load_cell(place, value, 4u * quad + 3u),
    );
}

fn store_cells(place: Place, value: u32, quad: u32, updated: vec4<f32>) {
    store_cell(place, value, 4u * quad, updated.x);
    store_cell(place, value, 4u * quad + 1u, updated.y);
    store_cell(place, value, 4u * quad + 2u, updated.z);
    store_cell(place, value, 4u * quad + 3u, updated.w);
}

fn clear_key(key: u32) {
    receptances[key] = 0.0;
    decays[key] = 0.0;
    keys[key] = 0.0;
}

// `at` is where the head starts in the token's row.
fn advance(thread: Thread, place: Place, at: u32) {
    var own_share = 0.0;
    for (var key = thread.index; key < SIZE; key += THREADS) {
        let channel = place.head * SIZE + key;
        let r = activations[params.receptance + at + key];
        let k = activations[params.key + at + key];
        receptances[key] = r;
        keys[key] = k;
        if params.decay_is_fixed != 0u {
            decays[key] = vectors[params.decay + channel];
        } else {
            decays[key] = activations[params.decay + at + key];
        }
        own_share += r * k * vectors[params.bonus + channel];
    }
    own_share = workgroup_sum(thread, vec4(own_share, 0.0, 0.0, 0.0)).x;

    for (var i = 0u; i < OWNED; i++) {
        let value = i * THREADS + thread.index;
        if value < SIZE {
            let v = activations[params.value + at + value];
            var read = vec4(0.0);
            for (var quad = 0u; quad < QUADS; quad++) {
                let past = recall(place, value, quad);
                read += past * receptance_quad(quad);
                remember(place, value, quad, past * decay_quad(quad) + v * key_quad(quad));
            }
            readouts[i] = dot(read, vec4(1.0)) + v * own_share;
            additions[i] = 0.0;
        }
    }
}
