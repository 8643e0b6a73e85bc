// Quantized matrices: codes of BITS bits, of which ZERO stands for zero, and factors in the form
// SCALES, for GROUPS groups in a step. A step is a run of 32 columns; see layout.rs.

const HALF = 0u;
const HALF_AND_MIN = 1u;
const SINGLE = 2u;
const NESTED_NIBBLES = 4u;
const STEP_QUADS = 8u;

@group(3) @binding(0) var<storage, read> weights: array<vec4<u32>>;

// The two halves of a run, a signed byte for each code.
struct Codes {
    first: vec4<u32>,
    second: vec4<u32>,
}

// A lane for each row. The two halves of a run differ only if there are two GROUPS.
struct Factors {
    first: vec4<f32>,
    second: vec4<f32>,
    offset: vec4<f32>,
    second_offset: vec4<f32>,
}

// One step of a band's 4 rows.
struct Block {
    a: Codes,
    b: Codes,
    c: Codes,
    d: Codes,
    factors: Factors,
}

// One step of one row, from prepare.wgsl.
struct Inputs {
    codes: Codes,
    // The scale, the sum of each half's codes, and the sum of the values.
    totals: vec4<f32>,
}

fn signed_bytes(word: u32) -> vec4<f32> {
    return vec4<f32>(bitcast<vec4<i32>>(vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u));
}

// The f16 that starts at bit `shift` of each lane.
fn halves(words: vec4<u32>, shift: u32) -> vec4<f32> {
    let low = words >> vec4(shift);
    return vec4(
        unpack2x16float(low.x).x,
        unpack2x16float(low.y).x,
        unpack2x16float(low.z).x,
        unpack2x16float(low.w).x,
    );
}

// The signed byte that starts at bit `shift` of each lane.
fn small_integers(words: vec4<u32>, shift: u32) -> vec4<f32> {
    return vec4<f32>(bitcast<vec4<i32>>(words << vec4(24u - shift)) >> vec4(24u));
}

// The four bits that start at bit `shift` of each lane.
fn nibbles(words: vec4<u32>, shift: u32) -> vec4<f32> {
    return vec4<f32>((words >> vec4(shift)) & vec4(15u));
}

fn load_codes(band: u32, row: u32, step: u32, steps: u32) -> Codes {
    let at = band + step;
    let words = weights[at + row * steps];
    if BITS == 8u {
        return Codes(words, weights[at + (4u + row) * steps]);
    }
    var codes = Codes(words & vec4(0x0f0f0f0fu), (words >> vec4(4u)) & vec4(0x0f0f0f0fu));
    if BITS == 5u {
        let high = vec4(weights[at + 4u * steps][row]);
        codes.first |= (high << vec4(4u, 3u, 2u, 1u)) & vec4(0x10101010u);
        codes.second |= (high >> vec4(0u, 1u, 2u, 3u)) & vec4(0x10101010u);
    } else if BITS == 6u {
        let shifts = vec4(0u, 2u, 4u, 6u);
        codes.first |= ((vec4(weights[at + 4u * steps][row]) >> shifts) & vec4(0x03030303u)) << vec4(4u);
        codes.second |= ((vec4(weights[at + 5u * steps][row]) >> shifts) & vec4(0x03030303u)) << vec4(4u);
    }
    return codes;
}

fn load_factors(band: u32, step: u32, steps: u32) -> Factors {
    let plane = band + BITS * steps;
    if SCALES == SINGLE {
        let scale = bitcast<vec4<f32>>(weights[plane + step]);
        return Factors(scale, scale, vec4(0.0), vec4(0.0));
    }
    if SCALES == HALF_AND_MIN {
        let words = weights[plane + step];
        return Factors(halves(words, 0u), halves(words, 0u), halves(words, 16u), halves(words, 16u));
    }
    let words = weights[plane + step / 2u];
    let shift = step % 2u * 16u;
    if SCALES == HALF {
        return Factors(halves(words, shift), halves(words, shift), vec4(0.0), vec4(0.0));
    }
    // Nested scales: small integers for the run, and two halves for each 8 runs.
    let outer = weights[plane + steps / 2u + step / 8u];
    let outer_scale = halves(outer, 0u) * UNIT;
    let outer_offset = halves(outer, 16u);
    if SCALES == NESTED_NIBBLES {
        return Factors(
            outer_scale * nibbles(words, shift),
            outer_scale * nibbles(words, shift + 8u),
            -outer_offset * nibbles(words, shift + 4u),
            -outer_offset * nibbles(words, shift + 12u),
        );
    }
    let scale = outer_scale * small_integers(words, shift);
    let other = small_integers(words, shift + 8u);
    if HAS_MINIMUM {
        return Factors(scale, scale, outer_offset * other, outer_offset * other);
    }
    return Factors(scale, outer_scale * other, vec4(0.0), vec4(0.0));
}

fn load_block(band: u32, step: u32, steps: u32) -> Block {
    return Block(
        load_codes(band, 0u, step, steps),
        load_codes(band, 1u, step, steps),
        load_codes(band, 2u, step, steps),
        load_codes(band, 3u, step, steps),
        load_factors(band, step, steps),
    );
}

fn load_inputs(start: u32, step: u32, steps: u32) -> Inputs {
    let at = start + step;
    let totals = bitcast<vec4<f32>>(activations[at + 2u * steps]);
    return Inputs(Codes(activations[at], activations[at + steps]), totals);
}

fn dots(a: vec4<u32>, b: vec4<u32>, c: vec4<u32>, d: vec4<u32>, x: vec4<u32>) -> vec4<Dot> {
    return vec4(dot16(a, x), dot16(b, x), dot16(c, x), dot16(d, x));
}

fn accumulate(sum: vec4<f32>, block: Block, x: Inputs) -> vec4<f32> {
    let first = dots(block.a.first, block.b.first, block.c.first, block.d.first, x.codes.first);
    let second = dots(block.a.second, block.b.second, block.c.second, block.d.second, x.codes.second);
    var scaled: vec4<f32>;
    if GROUPS == 2u {
        scaled = block.factors.first * (vec4<f32>(first) - ZERO * x.totals.y)
            + block.factors.second * (vec4<f32>(second) - ZERO * x.totals.z);
    } else {
        scaled = block.factors.first * (vec4<f32>(first + second) - ZERO * (x.totals.y + x.totals.z));
    }
    if HAS_MINIMUM && GROUPS == 2u {
        let offsets = block.factors.offset * x.totals.y + block.factors.second_offset * x.totals.z;
        return sum + (scaled + offsets) * x.totals.x;
    }
    if HAS_MINIMUM {
        return sum + scaled * x.totals.x + block.factors.offset * x.totals.w;
    }
    return sum + scaled * x.totals.x;
}

// Quad `quad` of one step of one row.
fn load_values(band: u32, row: u32, step: u32, steps: u32, quad: u32) -> vec4<f32> {
    let codes = load_codes(band, row, step, steps);
    let factors = load_factors(band, step, steps);
    let word = select(codes.first, codes.second, quad >= 4u)[quad % 4u];
    let scale = select(factors.first, factors.second, quad >= 4u)[row];
    let offset = select(factors.offset, factors.second_offset, quad >= 4u)[row];
    return scale * (signed_bytes(word) - ZERO) + offset;
}
