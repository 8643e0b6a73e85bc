// What every kernel starts with.
//
// Bind groups: 0 is the step's parameters and tables, 1 the activations, 2 the vectors, and 3 either
// weights or states. A kernel views each as scalars or as quads (vectors of four), and its offsets
// count whichever it uses. Rows of activations are padded to whole quads, with anything.

// The offset of an optional operand that is absent.
const NONE = 0xffffffffu;

@group(0) @binding(1) var<storage, read> tables: array<u32>;

// A piece of work on one sequence.
struct Span {
    // The sequence's rows.
    first: u32,
    end: u32,
    // The position of its first row.
    position: u32,
    // The first quad of its state for this layer.
    memory: u32,
    // Where the piece starts among the sequence's items.
    item: u32,
}

fn read_span(table: u32, index: u32) -> Span {
    let at = table + 5u * index;
    return Span(tables[at], tables[at + 1u], tables[at + 2u], tables[at + 3u], tables[at + 4u]);
}

// Quad `quad` of a row of `width`, with zeros for its padding.
fn without_padding(value: vec4<f32>, quad: u32, width: u32) -> vec4<f32> {
    return select(vec4(0.0), value, 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4(width));
}
