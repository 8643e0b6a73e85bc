// RWKV-7's recurrence, within head.wgsl. Its memory is `[head][value][key]`, with each value's keys
// padded to whole quads.

struct Params {
    head: Head,
    receptance: u32,
    decay: u32,
    key: u32,
    value: u32,
    rate: u32,
    first_value: u32,
    first_share: u32,
    removal: u32,
    replacement: u32,
    bonus: u32,
}

@group(3) @binding(0) var<storage, read_write> states: array<vec4<f32>>;

// κ and κa, before κ is scaled to length 1.
var<workgroup> probes: array<f32, 4u * QUADS>;
var<workgroup> removals: array<f32, 4u * QUADS>;

fn probe_quad(i: u32) -> vec4<f32> {
    return vec4(probes[4u * i], probes[4u * i + 1u], probes[4u * i + 2u], probes[4u * i + 3u]);
}

fn removal_quad(i: u32) -> vec4<f32> {
    return vec4(removals[4u * i], removals[4u * i + 1u], removals[4u * i + 2u], removals[4u * i + 3u]);
}

fn cell_index(place: Place, value: u32, quad: u32) -> u32 {
    return place.memory + (place.head * SIZE + value) * QUADS + quad;
}

fn load_cells(place: Place, value: u32, quad: u32) -> vec4<f32> {
    let stored = states[cell_index(place, value, quad)];
    if SIZE % 4u == 0u {
        return stored;
    }
    return without_padding(stored, quad, SIZE);
}

fn store_cells(place: Place, value: u32, quad: u32, updated: vec4<f32>) {
    states[cell_index(place, value, quad)] = updated;
}

fn clear_key(key: u32) {
    receptances[key] = 0.0;
    decays[key] = 0.0;
    keys[key] = 0.0;
    probes[key] = 0.0;
    removals[key] = 0.0;
}

// `at` is where the head starts in the token's row.
fn advance(thread: Thread, place: Place, at: u32) {
    // The square of κ's length, and the token's share of its own value.
    var sums = vec4(0.0);
    for (var key = thread.index; key < SIZE; key += THREADS) {
        let channel = place.head * SIZE + key;
        let r = activations[params.receptance + at + key];
        let k = activations[params.key + at + key];
        let rate = activations[params.rate + at + key];
        let probe = k * vectors[params.removal + channel];
        let written = k * (1.0 + (rate - 1.0) * vectors[params.replacement + channel]);
        receptances[key] = r;
        decays[key] = activations[params.decay + at + key];
        keys[key] = written;
        probes[key] = probe;
        removals[key] = probe * rate;
        sums += vec4(probe * probe, r * written * vectors[params.bonus + channel], 0.0, 0.0);
    }
    sums = workgroup_sum(thread, sums);

    for (var i = 0u; i < OWNED; i++) {
        let value = i * THREADS + thread.index;
        if value < SIZE {
            var v = activations[params.value + at + value];
            if params.first_value != NONE {
                v += activations[params.first_share + at + value] * (activations[params.first_value + at + value] - v);
            }
            var probed = vec4(0.0);
            for (var quad = 0u; quad < QUADS; quad++) {
                probed += recall(place, value, quad) * probe_quad(quad);
            }
            let removed = dot(probed, vec4(1.0)) / max(sums.x, 1e-24);
            var read = vec4(0.0);
            for (var quad = 0u; quad < QUADS; quad++) {
                let kept = recall(place, value, quad) * decay_quad(quad);
                let updated = kept - removed * removal_quad(quad) + v * key_quad(quad);
                remember(place, value, quad, updated);
                read += updated * receptance_quad(quad);
            }
            readouts[i] = dot(read, vec4(1.0));
            additions[i] = v * sums.y;
        }
    }
}
