// What the attention kernels share. A layer's cache is `[token][keys, values][head][channel]`, in f32
// if EXACT and otherwise f16, with each head of SIZE channels padded with zeros to chunks of 8.

const CHUNKS = (SIZE + 7u) / 8u;
const CHUNK_QUADS = select(1u, 2u, EXACT);

@group(0) @binding(0) var<uniform> params: Params;
@group(1) @binding(0) var<storage, read_write> activations: array<f32>;
@group(3) @binding(0) var<storage, read_write> states: array<vec4<u32>>;

struct Chunk {
    first: vec4<f32>,
    second: vec4<f32>,
}

// The first quad of a chunk. Value heads are numbered after the key heads.
fn chunk_index(span: Span, position: u32, head: u32, chunk: u32) -> u32 {
    return span.memory + ((position * 2u * params.heads + head) * CHUNKS + chunk) * CHUNK_QUADS;
}

// One channel of the head that starts at `start`, turned by the angles of `row`.
fn rotated(start: u32, row: u32, channel: u32) -> f32 {
    let pairs = params.pairs;
    if channel >= 2u * pairs {
        return activations[start + channel];
    }
    let pair = channel % pairs;
    let angles = params.rotations + row * ((2u * pairs + 3u) / 4u * 4u) + pair;
    let x = activations[start + pair];
    let y = activations[start + pair + pairs];
    let cosine = activations[angles];
    let sine = activations[angles + pairs];
    return select(x * cosine - y * sine, x * sine + y * cosine, channel >= pairs);
}
