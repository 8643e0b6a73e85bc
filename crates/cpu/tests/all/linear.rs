//! Projections: the products, their inputs and what follows them.

use std::array;

use redpoll_core::{
    DType,
    backend::{Activation, Backend, Input, Linear, MAX_GROUP, Shifted},
};
use redpoll_cpu::{Buffer, Cpu, Matrix};
use redpoll_testkit::Rng;

use crate::{
    rig::{Expected, Rig, Table, assert_same_bits, exactly, output, used_buffer},
    weights::{Stored, every_dtype},
};

fn product(cpu: &mut Cpu, matrix: &Matrix, x: &Buffer, activation: Activation) -> Vec<f32> {
    output(|out| cpu.linear(&mut [Linear::store(matrix, Input::Plain(x), out).then(activation)]))
}

/// Checks all of `x` against the reference, and that its first few tokens alone give the same bits.
fn check_tiles(rig: &mut Rig, case: &str, weights: &Stored, x: &Table) {
    rig.check(case, &weights.times((0..x.rows()).map(|row| x.row(row))), |cpu| {
        let matrix = weights.upload(cpu);
        let all = product(cpu, &matrix, &x.buffer(), Activation::Identity);
        for tokens in 1..x.rows().min(20) {
            let x = Buffer::new(x.width, &x.values[..tokens * x.width]);
            let (first, few) =
                (&all[..tokens * weights.table.rows()], product(cpu, &matrix, &x, Activation::Identity));
            assert_same_bits(format_args!("{case}, cut to {tokens} tokens"), first, &few);
        }
        all
    });
}

#[test]
fn every_type_at_every_tile_and_awkward_size() {
    let (mut rig, mut rng) = (Rig::new(), Rng::new(1));
    for dtype in every_dtype() {
        // Columns are read in chunks of 256 floats or 512 codes, rows in panels of 32, and tokens in
        // tasks of at most 128 or 256.
        let columns = match dtype.block_len() {
            1 => [1, 7, 263, 529],
            32 => [32, 96, 544, 1056],
            _ => [256, 256, 768, 1280],
        };
        for ((rows, tokens), columns) in [(1, 257), (33, 129), (49, 35), (31, 18)].into_iter().zip(columns) {
            let (weights, x) =
                (Stored::random(&mut rng, dtype, rows, columns), Table::normal(&mut rng, tokens, columns));
            check_tiles(&mut rig, &format!("{dtype} {rows}×{columns}"), &weights, &x);
        }
    }
}

/// Up to 8 tokens read a matrix of 8 panels for each thread as four streams. More do that only with AMX,
/// which multiplies 32 or more.
#[test]
fn tall_matrices_with_any_number_of_panels_left_over_from_the_streams() {
    let (mut alone, mut threaded, mut rng) = (Rig::new(), Rig::threaded(), Rng::new(9));
    let mut check = |rig: &mut Rig, dtype: DType, rows, columns| {
        let tokens = if [DType::Q4_0, DType::Q4_K].contains(&dtype) { 35 } else { 9 };
        let (weights, x) =
            (Stored::random(&mut rng, dtype, rows, columns), Table::normal(&mut rng, tokens, columns));
        check_tiles(rig, &format!("{dtype} {rows}×{columns}"), &weights, &x);
    };
    for (dtype, rows) in every_dtype().zip([250, 257, 320, 335].into_iter().cycle()) {
        let past_a_chunk = match dtype.block_len() {
            1 => 263,
            block => 512 + block,
        };
        check(&mut alone, dtype, rows, past_a_chunk);
    }
    for dtype in [DType::F16, DType::Q4_0] {
        check(&mut threaded, dtype, 25 * 32 + 5, 32);
    }
}

#[test]
fn codes_and_inputs_at_their_limits_overflow_no_sum() {
    let (mut rig, mut rng) = (Rig::new(), Rng::new(2));
    let signs: [fn(usize) -> bool; 7] = [
        |_| true,
        |_| false,
        |i| i % 2 == 0,
        |i| i % 4 < 2,
        |i| i % 8 < 4,
        |i| i % 32 < 16,
        |i| i % 32 >= 16,
    ];
    let values = signs.iter().flat_map(|sign| (0..256).map(move |i| if sign(i) { 127.0 } else { -127.0 }));
    let x = Table { width: 256, values: values.collect() };
    for dtype in every_dtype().filter(|dtype| dtype.is_quantized()) {
        let fill = |row: usize| Some([0x00, 0xff, 0x7f, 0x80, 0x81][row % 5]);
        check_tiles(&mut rig, &dtype.to_string(), &Stored::with_codes(&mut rng, dtype, (32, 256), fill), &x);
        // A single token has a kernel of its own, and `check_tiles` gives that only the first.
        let (weights, negative) = (Stored::with_codes(&mut rng, dtype, (32, 256), fill), vec![-127.0; 256]);
        check_tiles(
            &mut rig,
            &format!("{dtype}, negative"),
            &weights,
            &Table { width: 256, values: negative },
        );
    }
}

#[test]
fn each_run_of_inputs_has_its_own_scale() {
    let (mut rig, mut rng) = (Rig::new(), Rng::new(3));
    let mut x = Table::normal(&mut rng, 6, 256);
    for (row, size) in x.values.chunks_mut(256).zip([1e-30, 0.0, 1e6, 1e30, 1.0, 1.0]) {
        row.iter_mut().for_each(|value| *value *= size);
    }
    // An outlier in each lane in turn, and runs of zeros as squared ReLU leaves them.
    (0..8).for_each(|run| x.values[4 * 256 + 36 * run] = -300.0);
    x.values[5 * 256 + 32..][..100].fill(0.0);
    for dtype in every_dtype() {
        check_tiles(&mut rig, &dtype.to_string(), &Stored::random(&mut rng, dtype, 17, 256), &x);
    }
}

#[test]
fn a_token_that_is_not_finite_spoils_no_other() {
    let (mut rig, mut rng) = (Rig::new(), Rng::new(4));
    let x = Table::normal(&mut rng, 1, 256);
    let beside = [&[f32::NAN; 256], &x.values[..], &[f32::INFINITY; 256]].concat();
    for dtype in every_dtype() {
        let weights = Stored::random(&mut rng, dtype, 5, 256);
        rig.check(dtype, &weights.times([x.row(0)].into_iter()), |cpu| {
            let matrix = weights.upload(cpu);
            product(cpu, &matrix, &Buffer::new(256, &beside), Activation::Identity)[5..10].to_vec()
        });
    }
}

#[test]
fn one_nan_in_any_column_reaches_every_output_of_its_token() {
    let (mut rig, mut rng) = (Rig::new(), Rng::new(10));
    let mut x = Table::normal(&mut rng, 32, 256);
    // Each token has its NaN in another lane.
    (0..32).for_each(|token| x.values[token * 256 + token % 8 * 32 + token] = f32::NAN);
    for dtype in every_dtype() {
        let weights = Stored::random(&mut rng, dtype, 1, 256);
        rig.check(dtype, &exactly(&[1.0; 33]), |cpu| {
            let matrix = weights.upload(cpu);
            let [together, alone] =
                [x.buffer(), x.pick(&[5])].map(|x| product(cpu, &matrix, &x, Activation::Identity));
            together.iter().chain(&alone).map(|value| f32::from(value.is_nan())).collect()
        });
    }
}

/// Sends each value of a matrix with one column through `activation`.
fn activate(cpu: &mut Cpu, column: &Stored, activation: Activation) -> Vec<f32> {
    let matrix = column.upload(cpu);
    product(cpu, &matrix, &Buffer::new(1, &[1.0]), activation)
}

#[test]
fn every_finite_16_bit_weight_is_read_exactly() {
    let mut rig = Rig::new();
    for (dtype, infinity) in [(DType::F16, 0x7c00u16), (DType::BF16, 0x7f80)] {
        let bytes: Vec<u8> =
            (0..infinity).flat_map(|bits| [bits, bits | 0x8000]).flat_map(u16::to_le_bytes).collect();
        let column = Stored::new(dtype, 1, &bytes);
        rig.check(dtype, &exactly(&column.table.values), |cpu| activate(cpu, &column, Activation::Identity));
    }
}

const ACTIVATIONS: [Activation; 7] = {
    use Activation::*;
    [Identity, Tanh, Sigmoid, Silu, ReluSquared, Decay6, Decay7]
};

fn plain(activation: Activation, x: f64) -> f64 {
    let sigmoid = 1.0 / (1.0 + (-x).exp());
    match activation {
        Activation::Identity => x,
        Activation::Tanh => x.tanh(),
        Activation::Sigmoid => sigmoid,
        Activation::Silu => x * sigmoid,
        Activation::ReluSquared => x.max(0.0).powi(2),
        Activation::Decay6 => (-x.exp()).exp(),
        // RWKV's own code has e^−½ to these six digits.
        Activation::Decay7 => (-0.606531 * sigmoid).exp(),
        Activation::Gelu | Activation::GeluTanh => unreachable!("hybrids.rs has their references"),
    }
}

/// The sigmoid of a negative number is nearly `eˣ`, so its relative error is that of the exponential.
#[test]
fn activations_are_accurate_for_any_argument() {
    let (mut rig, mut rng) = (Rig::new(), Rng::new(5));
    let edges = [0.0, 1e-30, 1e-4, 44.0, 87.0, 87.5, 88.0, 89.0, 104.0, 1e4, 1e10, 1e18, 1e30];
    let arguments =
        [rng.uniforms(1500, -90.0, 90.0), rng.normals(1500, 2.0), edges.into(), edges.map(|x| -x).into()]
            .concat();
    let column =
        Stored::new(DType::F32, 1, &arguments.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>());
    for activation in ACTIVATIONS {
        let expect = |x: f64| {
            let value = plain(activation, x);
            let size = match activation {
                // It comes from a sigmoid, so its error is absolute.
                Activation::Tanh => 1.0,
                // The outer exponential magnifies the error of the inner.
                Activation::Decay6 => value * (1.0 + x.min(5.0).exp()),
                _ => value.abs(),
            };
            // The exponential stops at the ends of the normal floats.
            Expected { value, slack: 3e-7 * size + f64::from(f32::MIN_POSITIVE) * x.abs().max(1.0) }
        };
        let expected: Vec<_> = arguments.iter().map(|&x| expect(x.into())).collect();
        rig.check(format_args!("{activation:?}"), &expected, |cpu| activate(cpu, &column, activation));
    }
}

/// An [`Input`], by the indices of the tables that it is made of.
#[derive(Clone, Copy, Debug)]
enum Form {
    Plain(usize),
    Product(usize, usize),
    /// Of the tables `ends` and `ends + 1`.
    Mix {
        ends: usize,
        share: usize,
        offset: Option<usize>,
    },
}

/// What the projections of a group read.
struct Sources {
    tables: [Table; 3],
    shares: [Table; 2],
}

/// A random [`Linear`].
struct Projection {
    weights: Stored,
    form: Form,
    bias: Option<Table>,
    activation: Activation,
    gate: Option<Table>,
    before: Option<Table>,
}

impl Projection {
    fn new(rng: &mut Rng, dtype: DType, form: Form, tokens: usize, columns: usize) -> Self {
        let rows = [1, 16, 17, 33, 70, 270][rng.below(6)];
        let mut maybe = |len| (rng.below(2) == 0).then(|| Table::normal(rng, len, rows));
        let (bias, gate, before) = (maybe(1), maybe(tokens), maybe(tokens));
        // Half are plain, since most activations flatten a wrong sum into a right result.
        let activation = ACTIVATIONS.get(rng.below(12)).copied().unwrap_or(Activation::Identity);
        Self { weights: Stored::random(rng, dtype, rows, columns), form, bias, activation, gate, before }
    }

    fn expected(&self, Sources { tables, shares }: &Sources) -> Vec<Expected> {
        let input = |token, i| match self.form {
            Form::Plain(x) => tables[x].at(token, i),
            Form::Product(x, y) => tables[x].at(token, i) * tables[y].at(token, i),
            Form::Mix { ends, share, offset } => {
                let (current, previous) = (tables[ends].at(token, i), tables[ends + 1].at(token, i));
                let share = shares[share].at(0, i) + offset.map_or(0.0, |offset| tables[offset].at(token, i));
                current + share * (previous - current)
            }
        };
        let (rows, columns) = (self.weights.table.rows(), self.weights.table.width);
        let inputs = (0..tables[0].rows()).map(|token| (0..columns).map(|i| input(token, i)).collect());
        let finish = |(index, sum): (usize, Expected)| {
            let of = |table: &Option<Table>, token| table.as_ref().map(|table| table.at(token, index % rows));
            let after = |sum| {
                let activated = plain(self.activation, sum + of(&self.bias, 0).unwrap_or(0.0));
                activated * of(&self.gate, index / rows).unwrap_or(1.0)
                    + of(&self.before, index / rows).unwrap_or(0.0)
            };
            let value = after(sum.value);
            let [low, high] = [-sum.slack, sum.slack].map(|miss| (after(sum.value + miss) - value).abs());
            Expected { value, slack: low.max(high) + 2e-6 * value.abs().max(1.0) }
        };
        self.weights.times(inputs).into_iter().enumerate().map(finish).collect()
    }
}

fn run_group(cpu: &mut Cpu, sources: &Sources, group: &[Projection]) -> Vec<f32> {
    let (tables, shares) =
        (sources.tables.each_ref().map(Table::buffer), sources.shares.each_ref().map(Table::buffer));
    let shifted: [_; 2] = array::from_fn(|ends| Shifted {
        current: sources.tables[ends].buffer(),
        previous: sources.tables[ends + 1].buffer(),
    });
    let buffer = |table: &Option<Table>| table.as_ref().map(Table::buffer);
    let mut parts: Vec<_> = group
        .iter()
        .map(|p| {
            (
                p.weights.upload(cpu),
                buffer(&p.bias),
                buffer(&p.gate),
                buffer(&p.before).unwrap_or_else(used_buffer),
            )
        })
        .collect();
    let mut linears = Vec::new();
    for (projection, (matrix, bias, gate, out)) in group.iter().zip(&mut parts) {
        let input = match projection.form {
            Form::Plain(x) => Input::Plain(&tables[x]),
            Form::Product(x, y) => Input::Product(&tables[x], &tables[y]),
            Form::Mix { ends, share, offset } => Input::Mix {
                x: &shifted[ends],
                share: &shares[share],
                offset: offset.map(|offset| &tables[offset]),
            },
        };
        let start = if projection.before.is_some() { Linear::add } else { Linear::store };
        linears.push(start(matrix, input, out).bias(&*bias).then(projection.activation).gate(&*gate));
    }
    cpu.linear(&mut linears);
    parts.iter().flat_map(|(.., out)| out.values()).copied().collect()
}

fn check_group(rig: &mut Rig, rng: &mut Rng, (tokens, columns): (usize, usize), members: &[(DType, Form)]) {
    let sources = Sources {
        tables: array::from_fn(|_| Table::normal(rng, tokens, columns)),
        shares: array::from_fn(|_| Table::uniform(rng, 1, columns, 0.0, 1.0)),
    };
    let group: Vec<_> =
        members.iter().map(|&(dtype, form)| Projection::new(rng, dtype, form, tokens, columns)).collect();
    let expected: Vec<_> = group.iter().flat_map(|projection| projection.expected(&sources)).collect();
    rig.check(format_args!("{tokens}×{columns} {members:?}"), &expected, |cpu| {
        run_group(cpu, &sources, &group)
    });
}

/// Any two of them differ in a way that must keep a group from preparing one input for both.
const FORMS: [Form; MAX_GROUP] = [
    Form::Plain(0),
    Form::Plain(1),
    Form::Product(0, 1),
    Form::Product(0, 2),
    Form::Mix { ends: 0, share: 0, offset: None },
    Form::Mix { ends: 0, share: 1, offset: None },
    Form::Mix { ends: 1, share: 0, offset: None },
    Form::Mix { ends: 0, share: 0, offset: Some(2) },
];

#[test]
fn every_form_of_input_with_bias_activation_gate_and_accumulation() {
    let (mut rig, mut rng) = (Rig::threaded(), Rng::new(6));
    for (dtype, shape) in [
        (DType::F32, (1, 5)),
        (DType::F16, (7, 277)),
        (DType::BF16, (130, 17)),
        (DType::Q8_0, (1, 544)),
        (DType::Q4_1, (130, 32)),
        (DType::Q6_K, (3, 256)),
    ] {
        check_group(&mut rig, &mut rng, shape, &FORMS.map(|form| (dtype, form)));
    }
}

#[test]
fn matrices_of_different_types_share_an_input() {
    let (mut rig, mut rng) = (Rig::new(), Rng::new(7));
    let dtypes: Vec<_> = every_dtype().collect();
    for (index, &first) in dtypes.iter().enumerate() {
        // Each type leads a group, so that it is the one whose prepared input the others might take.
        for others in dtypes.chunks(MAX_GROUP - 1) {
            let form = [FORMS[0], FORMS[4]][index % 2];
            let members: Vec<_> = [first].iter().chain(others).map(|&dtype| (dtype, form)).collect();
            check_group(&mut rig, &mut rng, (1 + index % 3, 256), &members);
        }
    }
}
