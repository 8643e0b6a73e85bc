//! Products with the rotated types.

use redpoll_core::{
    DType,
    backend::{Backend, Input, Linear, Weights},
    rotated::{CHUNK, GROUP, Group, Rotated, rotate, unrotate},
};
use redpoll_cpu::{Buffer, Cpu, Isa, Matrix};
use redpoll_testkit::Rng;

use crate::rig::{Expected, Rig, Table, assert_same_bits, dot, exactly, output, widen, within};

/// A matrix of random codes and sub-scales.
struct Stored {
    dtype: DType,
    bytes: Vec<u8>,
    balance: Option<Vec<f32>>,
    /// Its values before the rotation is undone.
    rotated: Table,
}

impl Stored {
    fn random(rng: &mut Rng, dtype: DType, [rows, columns]: [usize; 2]) -> Self {
        let format = Rotated::of(dtype).unwrap();
        let sub_scales: Vec<_> = format.sub_scales().collect();
        let group = |rng: &mut Rng, _| Group {
            codes: std::array::from_fn(|_| rng.below(1 << format.bits) as u8),
            sub_scale: sub_scales[rng.below(sub_scales.len())],
        };
        let balance = (rows % 2 == 1).then(|| rng.uniforms(columns, 0.2, 3.0));
        Self { balance, ..Self::of_groups(rng, dtype, [rows, columns], group) }
    }

    /// `group` is given the row.
    fn of_groups(
        rng: &mut Rng,
        dtype: DType,
        [rows, columns]: [usize; 2],
        group: impl Fn(&mut Rng, usize) -> Group,
    ) -> Self {
        let format = Rotated::of(dtype).unwrap();
        let row_bytes = dtype.bytes_for(columns).unwrap();
        let (mut bytes, mut values) = (vec![0; rows * row_bytes], Vec::new());
        for (row, bytes) in bytes.chunks_mut(row_bytes).enumerate() {
            (0..columns.div_ceil(CHUNK))
                .for_each(|chunk| format.set_scale(bytes, chunk, rng.uniform(0.005, 0.02)));
            for index in 0..columns / GROUP {
                let scale = format.scale(bytes, index * GROUP / CHUNK);
                let group = group(rng, row);
                format.write(&group, bytes, index);
                values.extend(format.values(&group, scale));
            }
        }
        Self { dtype, bytes, balance: None, rotated: Table { width: columns, values } }
    }

    fn weights(&self) -> Weights<'_> {
        let shape = [self.rotated.rows(), self.rotated.width];
        Weights { balance: self.balance.as_deref(), ..Weights::new(self.dtype, shape, &self.bytes) }
    }

    /// Each chunk of a token is rounded as the kernels do it, and the rest is in `f64`.
    fn times(&self, x: &Table) -> Vec<Expected> {
        let (weights, mut products) = (widen(&self.rotated.values), Vec::new());
        for token in x.values.chunks(x.width) {
            let mut token = token.to_vec();
            token.iter_mut().zip(self.balance.iter().flatten()).for_each(|(value, factor)| *value *= factor);
            rotate(&mut token);
            for chunk in token.chunks_mut(CHUNK) {
                let step = chunk.iter().fold(1e-30f32, |most, value| most.max(value.abs())) * (1.0 / 127.0);
                chunk.iter_mut().for_each(|value| *value = (*value * (1.0 / step)).round_ties_even() * step);
            }
            let token = widen(&token);
            let slack = 3e-7 * token.iter().map(|x| x.abs()).sum::<f64>();
            products.extend(weights.chunks(x.width).map(|row| Expected { value: dot(row, &token), slack }));
        }
        products
    }

    /// Checks all of `x` against the reference, and that its first tokens alone give the same bits.
    fn check(&self, rig: &mut Rig, x: &Table) {
        let case = format!("{} {}×{}", self.dtype, self.rotated.rows(), x.width);
        rig.check(&case, &self.times(x), |cpu| {
            let matrix = cpu.matrix(self.weights()).unwrap();
            let all = product(cpu, &matrix, &x.buffer());
            for tokens in (1..=13).chain([15, 16, 17, 32, 33, 48]).filter(|&tokens| tokens < x.rows()) {
                let few = product(cpu, &matrix, &Buffer::new(x.width, &x.values[..tokens * x.width]));
                assert_same_bits(format_args!("{case}, cut to {tokens} tokens"), &all[..few.len()], &few);
            }
            all
        });
    }
}

fn product(cpu: &mut Cpu, matrix: &Matrix, x: &Buffer) -> Vec<f32> {
    output(|out| cpu.linear(&mut [Linear::store(matrix, Input::Plain(x), out)]))
}

#[test]
fn every_type_at_every_tile_and_awkward_size() {
    let (mut rig, mut rng) = (Rig::threaded(), Rng::new(1));
    for &dtype in DType::ROTATED {
        // The last is tall enough to be read in streams.
        for (rows, columns, tokens) in [(1, 64, 257), (33, 192, 50), (18, 1024 + 576, 19), (290, 128, 14)] {
            Stored::random(&mut rng, dtype, [rows, columns])
                .check(&mut rig, &Table::normal(&mut rng, tokens, columns));
        }
    }
}

#[test]
fn codes_sub_scales_and_inputs_at_their_limits_overflow_no_sum() {
    let (mut rig, mut rng) = (Rig::new(), Rng::new(2));
    let signs: [fn(usize) -> bool; 6] =
        [|_| true, |_| false, |i| i % 2 == 0, |i| i % 4 < 2, |i| i % 4 >= 2, |i| i % 64 < 32];
    let mut values: Vec<f32> =
        signs.iter().flat_map(|sign| (0..CHUNK).map(|i| if sign(i) { 1.0 } else { -1.0 })).collect();
    values.chunks_mut(CHUNK).for_each(unrotate);
    let x = Table { width: CHUNK, values };
    for &dtype in DType::ROTATED {
        let format = Rotated::of(dtype).unwrap();
        let group = |_: &mut Rng, row: usize| Group {
            codes: [[0, ((1u32 << format.bits) - 1) as u8][row % 2]; GROUP],
            sub_scale: [*format.sub_scales().start(), *format.sub_scales().end()][row / 2 % 2],
        };
        Stored::of_groups(&mut rng, dtype, [4, CHUNK], group).check(&mut rig, &x);
    }
}

#[test]
fn one_nan_reaches_every_output_of_its_token_and_no_other() {
    let (mut rig, mut rng) = (Rig::new(), Rng::new(3));
    let mut x = Table::normal(&mut rng, 6, 192);
    x.values[192 + 5] = f32::NAN;
    x.values[3 * 192 + 191] = f32::INFINITY;
    x.values[5 * 192..].fill(0.0);
    for &dtype in DType::ROTATED {
        let stored = Stored::random(&mut rng, dtype, [1, 192]);
        rig.check(dtype, &exactly(&[1.0, 0.0, 1.0, 0.0, 1.0, 1.0]), |cpu| {
            let matrix = cpu.matrix(stored.weights()).unwrap();
            product(cpu, &matrix, &x.buffer()).iter().map(|value| f32::from(value.is_finite())).collect()
        });
    }
}

#[test]
fn matrices_share_an_input_only_if_their_bits_and_balances_agree() {
    let (mut rig, mut rng) = (Rig::new(), Rng::new(4));
    let x = Table::normal(&mut rng, 2, 128);
    let members =
        [(DType::R4, 2), (DType::R4, 3), (DType::R4, 5), (DType::R5, 2), (DType::R8, 2), (DType::R4, 4)];
    let group = members.map(|(dtype, rows)| Stored::random(&mut rng, dtype, [rows, 128]));
    let expected: Vec<_> = group.iter().flat_map(|stored| stored.times(&x)).collect();
    rig.check("a group", &expected, |cpu| {
        let (input, mut outputs) = (x.buffer(), <[Buffer; 6]>::default());
        let matrices = group.each_ref().map(|stored| cpu.matrix(stored.weights()).unwrap());
        let pairs = matrices.iter().zip(&mut outputs);
        cpu.linear(
            &mut pairs
                .map(|(matrix, out)| Linear::store(matrix, Input::Plain(&input), out))
                .collect::<Vec<_>>(),
        );
        outputs.iter().flat_map(Buffer::values).copied().collect()
    });
}

#[test]
fn a_matrix_gives_back_its_bytes_and_its_rows() {
    let (mut rig, mut rng) = (Rig::new(), Rng::new(5));
    for &dtype in DType::ROTATED {
        let stored = Stored::random(&mut rng, dtype, [35, 1024 + 192]);
        let mut row = stored.rotated.values[34 * stored.rotated.width..].to_vec();
        unrotate(&mut row);
        row.iter_mut().zip(stored.balance.iter().flatten()).for_each(|(value, factor)| *value *= factor);
        rig.check(dtype, &within(1e-6, &widen(&row)), |cpu| {
            let matrix = cpu.matrix(stored.weights()).unwrap();
            let mut bytes = vec![0; stored.bytes.len()];
            matrix.unpack(&mut bytes, cpu.pool());
            assert!(bytes == stored.bytes, "{dtype}");
            output(|out| cpu.embed(&matrix, &[34], out))
        });
    }
}

#[test]
fn a_sub_scale_whose_weights_would_not_fit_a_byte_is_refused() {
    let (mut rng, mut cpu) = (Rng::new(6), Cpu::new(Isa::best(), 1));
    for (dtype, sub_scale) in [(DType::R4, 17), (DType::R4, -16), (DType::R5, 9), (DType::R5, -8)] {
        let stored =
            Stored::of_groups(&mut rng, dtype, [1, 64], |_, _| Group { codes: [0; GROUP], sub_scale });
        let error = cpu.matrix(Weights { name: "up", ..stored.weights() }).err().unwrap().to_string();
        assert!(error.contains("\"up\"") && error.contains(&format!("sub-scale of {sub_scale}")), "{error}");
    }
}
