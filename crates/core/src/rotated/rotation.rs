//! The rotation: an orthogonal map that spreads each value of a row over up to 1,024 others.
//!
//! ```text
//! for chunk in row:                      1,024 values; the last may have fewer
//!     for window in windows(chunk):      one or two, each as long as a power of two
//!         window = hadamard(window · SIGNS / √len)
//! ```

use std::ops::Range;

/// Values that are mixed with each other.
pub const CHUNK: usize = 1024;

/// Without them, a row of equal values would become one spike.
pub static SIGNS: [f32; CHUNK] = {
    let mut signs = [1.0; CHUNK];
    let mut state: u32 = 0;
    let mut index = 0;
    while index < CHUNK {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        if state >> 31 == 1 {
            signs[index] = -1.0;
        }
        index += 1;
    }
    signs
};

/// The largest power of two that fits at the start of a chunk of `len`, and if that leaves any out, at its end.
#[inline(always)]
pub fn windows(len: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
    let span = 1 << len.ilog2();
    std::iter::once(0..span).chain((span < len).then_some(len - span..len))
}

/// Rotates a `row` of whole groups.
pub fn rotate(row: &mut [f32]) {
    for chunk in row.chunks_mut(CHUNK) {
        for window in windows(chunk.len()) {
            apply_signs(&mut chunk[window.clone()]);
            hadamard(&mut chunk[window]);
        }
    }
}

/// The inverse of [`rotate`].
pub fn unrotate(row: &mut [f32]) {
    for chunk in row.chunks_mut(CHUNK) {
        for window in windows(chunk.len()).rev() {
            hadamard(&mut chunk[window.clone()]);
            apply_signs(&mut chunk[window]);
        }
    }
}

fn apply_signs(window: &mut [f32]) {
    let norm = 1.0 / (window.len() as f32).sqrt();
    window.iter_mut().zip(&SIGNS).for_each(|(value, sign)| *value *= sign * norm);
}

/// Replaces each pair of values that are 1 apart by their sum and difference, then 2 apart, and so on.
fn hadamard(window: &mut [f32]) {
    // With constant distances, the compiler turns the first steps into shuffles.
    for eight in window.as_chunks_mut::<8>().0 {
        butterflies(eight, 1);
        butterflies(eight, 2);
        butterflies(eight, 4);
    }
    for step in 3..window.len().ilog2() {
        butterflies(window, 1 << step);
    }
}

#[inline(always)]
fn butterflies(values: &mut [f32], distance: usize) {
    for pair in values.chunks_exact_mut(2 * distance) {
        let (low, high) = pair.split_at_mut(distance);
        for (low, high) in low.iter_mut().zip(high) {
            (*low, *high) = (*low + *high, *low - *high);
        }
    }
}
