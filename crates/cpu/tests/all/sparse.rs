//! Products that skip zeros, which must give the bits of those that do not.

use redpoll_core::{
    DType,
    backend::{Backend, Input, Linear, Weights},
};
use redpoll_cpu::{Buffer, Cpu, Matrix};
use redpoll_testkit::Rng;

use crate::{
    rig::{Rig, Table, assert_same_bits, output},
    weights::Stored,
};

/// The types that skip zeros, and one that does not.
const TYPES: [DType; 5] = [DType::Q4_0, DType::Q4_1, DType::Q4_K, DType::Q8_0, DType::Q5_0];

fn product(cpu: &mut Cpu, matrix: &Matrix, x: &Buffer) -> Vec<f32> {
    output(|out| cpu.linear(&mut [Linear::store(matrix, Input::Plain(x), out)]))
}

/// Checks each token alone, then ever more of them together.
fn check(rig: &mut Rig, dtype: DType, stored: &Stored, x: &Table) {
    let rows = stored.table.rows();
    rig.check(dtype, &stored.times((0..x.rows()).map(|row| x.row(row))), |cpu| {
        let dense = stored.upload(cpu);
        let all = product(cpu, &dense, &x.buffer());
        let sparse = cpu.matrix(Weights { sparse_inputs: true, ..stored.weights() }).unwrap();
        for token in 0..x.rows() {
            let case = format!("{dtype}, token {token}");
            assert_same_bits(&case, &all[token * rows..][..rows], &product(cpu, &sparse, &x.pick(&[token])));
            if [1, 2, 4, 8, 15, 16, x.rows() - 1].contains(&token) {
                let first = Buffer::new(x.width, &x.values[..(token + 1) * x.width]);
                assert_same_bits(&case, &all[..(token + 1) * rows], &product(cpu, &sparse, &first));
            }
        }
        let mut bytes = vec![0; stored.weights().bytes.len()];
        sparse.unpack(&mut bytes, cpu.pool());
        assert!(bytes == stored.weights().bytes, "{dtype}");
        all
    });
}

#[test]
fn any_share_of_zeros_with_any_number_of_tokens() {
    let (mut rig, mut rng) = (Rig::new(), Rng::new(1));
    // In the first, a crossed panel is short of rows. The others have panels left over.
    for (dtype, rows) in TYPES.into_iter().zip([250, 257, 256, 290, 256]) {
        let columns = 512 + dtype.block_len();
        let mut x = Table::normal(&mut rng, 35, columns);
        for (row, live) in
            x.values.chunks_mut(columns).zip([13, 2, 50, 100, 0, 13, 30, 13, 90].into_iter().cycle())
        {
            row.iter_mut().filter(|_| rng.below(100) >= live).for_each(|value| *value = 0.0);
        }
        check(&mut rig, dtype, &Stored::random(&mut rng, dtype, rows, columns), &x);
    }
}

#[test]
fn codes_and_inputs_at_their_limits_overflow_no_sum() {
    let (mut rig, mut rng) = (Rig::new(), Rng::new(2));
    let inputs: [fn(usize) -> f32; 4] =
        [|_| 1.0, |_| -1.0, |i| if i % 4 < 2 { 1.0 } else { -1.0 }, |i| if i % 32 == 0 { 0.0 } else { -1.0 }];
    let x = Table { width: 256, values: inputs.iter().flat_map(|input| (0..256).map(input)).collect() };
    for dtype in TYPES {
        let fill = |row: usize| Some([0x00, 0xff, 0x7f, 0x80, 0x81][row % 5]);
        check(&mut rig, dtype, &Stored::with_codes(&mut rng, dtype, (256, 256), fill), &x);
    }
}
