//! The operators that take each row on its own.

use redpoll_core::backend::Backend;
use redpoll_testkit::Rng;

use crate::{
    rig::{Subject, devices, one_device},
    weights::{Stored, every_dtype},
};

/// Every row of a table, in a scattered order.
pub fn embedded<B: Subject>(backend: &mut B, stored: &Stored) -> Vec<f32> {
    let tokens: Vec<_> = (0..stored.rows).map(|index| (index * 5 % stored.rows) as u32).collect();
    let (table, mut out) = (stored.upload(backend), backend.used_buffer());
    backend.embed(&table, &tokens, &mut out);
    backend.values(&out, tokens.len() * stored.columns)
}

#[test]
fn tables_of_every_type() {
    for dtype in every_dtype() {
        let columns = if dtype.is_quantized() { 3 * dtype.block_len() } else { 261 };
        let stored = Stored::random(&mut Rng::new(1), dtype, 11, columns);
        agree!(one_device(), dtype, 1e-6, |backend| embedded(backend, &stored));
    }
}

#[test]
fn gathering_copies_rows_exactly() {
    for width in [1, 64, 259] {
        agree!(one_device(), width, 0.0, |backend| {
            let (x, mut out) = (backend.normals(&mut Rng::new(2), 9, width), backend.used_buffer());
            backend.gather(&x, &[8, 0, 3, 3], &mut out);
            backend.values(&out, 4 * width)
        });
    }
}

#[test]
fn layer_and_rms_norms() {
    for (width, biased) in [(1, false), (7, true), (7, false), (1024, true), (2567, true), (2567, false)] {
        agree!(devices(), format!("{width} {biased}"), 2e-5, |backend| {
            let rng = &mut Rng::new(3);
            // Small and off centre, so that the epsilon and the mean both show.
            let x = backend.buffer(width, &rng.uniforms(3 * width, 0.1, 0.3));
            let (norm, mut out) = (backend.random_norm(rng, width, biased), backend.used_buffer());
            backend.norm(&x, &norm, &mut out);
            backend.values(&out, 3 * width)
        });
    }
}

#[test]
fn each_row_times_its_own_matrix() {
    for (inputs, outputs) in [(1, 1), (5, 5), (32, 67)] {
        agree!(one_device(), format!("{inputs}×{outputs}"), 1e-5, |backend| {
            let rng = &mut Rng::new(4);
            let (x, matrices) = (backend.normals(rng, 3, inputs), backend.normals(rng, 3, inputs * outputs));
            let mut out = backend.used_buffer();
            backend.row_products(&x, &matrices, &mut out);
            backend.values(&out, 3 * outputs)
        });
    }
}
