//! The operators that work on each row alone.

use redpoll_core::backend::Backend;
use redpoll_testkit::Rng;

use crate::{
    rig::{PlainNorm, Rig, Table, exactly, output, within},
    weights::{Stored, every_dtype},
};

#[test]
fn embedding_gives_the_stored_values_of_every_type() {
    let (mut rig, mut rng) = (Rig::threaded(), Rng::new(1));
    let tokens = [34, 0, 15, 16, 31, 32, 0, 7, 23, 33];
    for dtype in every_dtype() {
        let weights = Stored::random(&mut rng, dtype, 35, 512 + dtype.block_len());
        let expected = exactly(weights.table.pick(&tokens).values());
        rig.check(dtype, &expected, |cpu| {
            let table = weights.upload(cpu);
            output(|out| cpu.embed(&table, &tokens.map(|token| token as u32), out))
        });
    }
}

#[test]
fn gathering_copies_rows_and_reading_copies_a_buffer() {
    let (mut rig, mut rng) = (Rig::threaded(), Rng::new(2));
    for width in [1, 17, 2049] {
        let x = Table::normal(&mut rng, 4, width);
        let expected = [3, 0, 3, 1, 2].map(|row| x.row(row)).concat();
        rig.check(width, &within(0.0, &expected), |cpu| {
            let (mut out, mut values) = (Default::default(), vec![0.0; 5 * width]);
            cpu.gather(&x.buffer(), &[3, 0, 3, 1, 2], &mut out);
            cpu.read(&out, &mut values).unwrap();
            values
        });
    }
}

#[test]
fn layer_and_rms_norms() {
    let (mut rig, mut rng) = (Rig::threaded(), Rng::new(3));
    for width in [1, 7, 16, 33, 1000] {
        let mut x = Table::normal(&mut rng, 6, width);
        // Rows of zeros, within epsilon, beyond f16, and off centre.
        let changes = [(0.0, 0.0), (1e-2, 0.0), (1e7, 0.0), (1.0, 4.0)];
        for (row, (size, mean)) in x.values.chunks_mut(width).zip(changes) {
            row.iter_mut().for_each(|value| *value = *value * size + mean);
        }
        for biased in [false, true] {
            let norm = PlainNorm::new(&mut rng, width, biased);
            let expected: Vec<_> = (0..x.rows()).flat_map(|row| norm.of(&x.row(row), 0)).collect();
            rig.check(format_args!("width {width}, bias {biased}"), &within(2e-6, &expected), |cpu| {
                output(|out| cpu.norm(&x.buffer(), &norm.norm(), out))
            });
        }
    }
}

#[test]
fn a_large_mean_does_not_swamp_the_variance() {
    let mut rng = Rng::new(4);
    let (x, norm) = (Table::uniform(&mut rng, 1, 70, 999.0, 1001.0), PlainNorm::new(&mut rng, 70, true));
    // The mean itself is rounded to 6e-5. A variance from the mean of squares would be off by a tenth.
    Rig::new().check("mean 1000", &within(5e-4, &norm.of(&x.row(0), 0)), |cpu| {
        output(|out| cpu.norm(&x.buffer(), &norm.norm(), out))
    });
}

#[test]
fn each_row_has_its_own_matrix() {
    let (mut rig, mut rng) = (Rig::threaded(), Rng::new(5));
    for (rows, inputs, outputs) in [(1, 1, 1), (3, 7, 17), (130, 2, 33), (2, 32, 32)] {
        let (x, matrices) =
            (Table::normal(&mut rng, rows, inputs), Table::normal(&mut rng, rows, inputs * outputs));
        let sum = |row, j| (0..inputs).map(|i| x.at(row, i) * matrices.at(row, i * outputs + j)).sum();
        let expected: Vec<f64> =
            (0..rows * outputs).map(|index| sum(index / outputs, index % outputs)).collect();
        rig.check(format_args!("{inputs}×{outputs}"), &within(3e-6, &expected), |cpu| {
            output(|out| cpu.row_products(&x.buffer(), &matrices.buffer(), out))
        });
    }
}
