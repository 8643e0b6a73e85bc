// Rotates the new keys, and stores them and the values in the cache. A thread writes a chunk.

struct Params {
    spans: u32,
    heads: u32,
    rotations: u32,
    // Pairs of a head's channels that turn.
    pairs: u32,
    key: u32,
    value: u32,
    stride: u32,
}

// The nearest finite f16, ties to even. Packing alone may round towards zero.
fn to_halves(values: vec4<f32>) -> vec2<u32> {
    let finite = clamp(values, vec4(-65504.0), vec4(65504.0));
    let bits = bitcast<vec4<u32>>(finite);
    let normal = bitcast<vec4<f32>>((bits + 0xfffu + ((bits >> vec4(13u)) & vec4(1u))) & vec4(0xffffe000u));
    let subnormal = round(finite * 0x1p24) * 0x1p-24;
    let rounded = select(normal, subnormal, abs(finite) < vec4(0x1p-14));
    return vec2(pack2x16float(rounded.xy), pack2x16float(rounded.zw));
}

fn entry(row: u32, head: u32, channel: u32) -> f32 {
    if channel >= SIZE {
        return 0.0;
    }
    if head < params.heads {
        return rotated(params.key + row * params.stride + head * SIZE, row, channel);
    }
    return activations[params.value + row * params.stride + (head - params.heads) * SIZE + channel];
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let head = id.x / CHUNKS;
    let chunk = id.x % CHUNKS;
    if head >= 2u * params.heads {
        return;
    }
    let span = read_span(params.spans, id.y);
    var entries: array<f32, 8>;
    for (var i = 0u; i < 8u; i++) {
        entries[i] = entry(span.first + span.item, head, 8u * chunk + i);
    }
    let first = vec4(entries[0], entries[1], entries[2], entries[3]);
    let second = vec4(entries[4], entries[5], entries[6], entries[7]);
    let at = chunk_index(span, span.position + span.item, head, chunk);
    if EXACT {
        states[at] = bitcast<vec4<u32>>(first);
        states[at + 1u] = bitcast<vec4<u32>>(second);
    } else {
        states[at] = vec4(to_halves(first), to_halves(second));
    }
}
