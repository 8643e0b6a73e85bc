//! What an error in each direction costs, in the form that error feedback needs.

use redpoll_core::{DType, rotated::rotate};
use redpoll_cpu::Pool;

use crate::{
    Summed, Unusable,
    algebra::{TILE, cholesky, each, transpose},
    grid::Grid,
};

/// The moments of a matrix's inputs as `L D Lᵀ`, for the types that [`Metric::suits`].
///
/// Columns are rounded from the last *place* to the first, and each can pass its error on only to those
/// that are left. So the places are in the order of the columns' power, with each group kept together.
pub struct Metric {
    group: usize,
    balance: Option<Vec<f32>>,
    /// The column at each place.
    pub(crate) order: Vec<usize>,
    /// `L`, by places. Only what is below its diagonal of ones means anything.
    pub(crate) carry: Vec<f32>,
    /// `D`: the cost of a squared error at each place, once the others have made up for what they can.
    pub(crate) costs: Vec<f32>,
}

impl Metric {
    /// For rounding to `dtype`, which must be a quantized type that Redpoll makes.
    pub fn new(moments: &Summed, dtype: DType, pool: &mut Pool) -> Result<Self, Unusable> {
        let n = moments.columns;
        let group = Grid::of(dtype).group;
        let mut matrix = damped(moments);
        let balance = dtype.is_rotated().then(|| balance_and_rotate(&mut matrix, n, pool));
        let order = order_by_power(&diagonal(&matrix, n), group);

        let mut carry = vec![0.0; n * n];
        each(pool, &mut carry.chunks_mut(n).enumerate().collect::<Vec<_>>(), |(place, row)| {
            let source = &matrix[order[*place] * n..][..n];
            let needed = n.min((*place + 1).next_multiple_of(TILE));
            row[..needed].iter_mut().zip(&order).for_each(|(value, &column)| *value = source[column]);
        });
        drop(matrix);
        cholesky(&mut carry, n, pool)?;
        let roots = diagonal(&carry, n);
        each(pool, &mut carry.chunks_mut(n).enumerate().collect::<Vec<_>>(), |(place, row)| {
            row[..*place].iter_mut().zip(&roots).for_each(|(value, root)| *value /= root);
        });
        let costs = roots.iter().map(|root| root * root).collect();
        Ok(Self { group, balance, order, carry, costs })
    }

    /// Whether it also serves matrices of `dtype`.
    pub fn suits(&self, dtype: DType) -> bool {
        self.group == Grid::of(dtype).group && self.balance.is_some() == dtype.is_rotated()
    }

    /// For a rotated type, what the inputs must be multiplied by before they are rotated.
    pub fn balance(&self) -> Option<&[f32]> {
        self.balance.as_deref()
    }
}

fn diagonal(matrix: &[f32], n: usize) -> Vec<f32> {
    matrix.iter().step_by(n + 1).copied().collect()
}

/// The moments in units of a typical channel's power, with more on the diagonal.
///
/// A sample shows correlations that are chance, the more so the fewer tokens it has for each channel, and
/// it leaves channels quiet that other texts use. So each channel gains a share of its own power, and of
/// the typical one. That is the median, since a few channels can have a million times as much.
fn damped(moments: &Summed) -> Vec<f32> {
    let n = moments.columns;
    let mut powers = diagonal(&moments.values, n);
    powers.retain(|&power| power > 0.0);
    powers.sort_by(f32::total_cmp);
    let typical = powers[powers.len() / 2];
    let share = 0.01 + 0.6 * n as f32 / moments.tokens as f32;
    let mut matrix: Vec<f32> = moments.values.iter().map(|value| value / typical).collect();
    matrix.iter_mut().step_by(n + 1).for_each(|power| *power += share * (*power + 0.2));
    matrix
}

/// Makes `matrix` the moments of the balanced and rotated inputs, and gives the balance.
///
/// After a rotation, the error is the weights' total power times the inputs', so part of a channel's size
/// should move into its weights. Without feedback half would be best. But feedback already makes up for
/// most of a strong channel, and a quarter gives SmolLM2 a tenth less divergence than half does.
fn balance_and_rotate(matrix: &mut Vec<f32>, n: usize, pool: &mut Pool) -> Vec<f32> {
    let balance: Vec<f32> =
        diagonal(matrix, n).iter().map(|power| 1.0 / power.sqrt().sqrt().sqrt()).collect();
    let change_rows = |matrix: &mut [f32], pool: &mut Pool| {
        each(pool, &mut matrix.chunks_mut(n).collect::<Vec<_>>(), |row| {
            row.iter_mut().zip(&balance).for_each(|(value, factor)| *value *= factor);
            rotate(row);
        });
    };
    change_rows(matrix, pool);
    let mut turned = vec![0.0; n * n];
    each(pool, &mut turned.chunks_mut(TILE * n).enumerate().collect::<Vec<_>>(), |(index, rows)| {
        transpose(&matrix[*index * TILE..], n, [n, rows.len() / n], rows, n);
    });
    change_rows(&mut turned, pool);
    *matrix = turned;
    balance
}

/// The groups from the weakest to the strongest, and within each, its columns likewise.
fn order_by_power(powers: &[f32], group: usize) -> Vec<usize> {
    let totals: Vec<f32> = powers.chunks(group).map(|powers| powers.iter().sum()).collect();
    let mut order: Vec<usize> = (0..powers.len()).collect();
    order.sort_by(|&a, &b| {
        let by_group = totals[a / group].total_cmp(&totals[b / group]).then((a / group).cmp(&(b / group)));
        by_group.then(powers[a].total_cmp(&powers[b]))
    });
    order
}
