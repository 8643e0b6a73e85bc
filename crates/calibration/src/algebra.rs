//! Products and factors of matrices that lie row after row. nalgebra does the arithmetic, a tile at a time.

use nalgebra::{DMatrix, Dyn, MatrixView, MatrixViewMut};
use redpoll_cpu::Pool;

use crate::Unusable;

/// Rows and columns in a tile.
pub(crate) const TILE: usize = 256;

pub(crate) type View<'a> = MatrixView<'a, f32, Dyn, Dyn, Dyn, Dyn>;
type ViewMut<'a> = MatrixViewMut<'a, f32, Dyn, Dyn, Dyn, Dyn>;

/// Runs `task` for each of `items`, on the pool.
pub(crate) fn each<T: Send>(pool: &mut Pool, items: &mut [T], task: impl Fn(&mut T) + Sync) {
    pool.for_each(items, &mut vec![(); pool.threads()], |item, ()| task(item));
}

/// The matrix at the start of `values`, whose rows are `stride` apart.
pub(crate) fn view(values: &[f32], stride: usize, [rows, columns]: [usize; 2]) -> View<'_> {
    View::from_slice_with_strides(values, rows, columns, stride, 1)
}

/// The transpose of [`view`].
pub(crate) fn transposed(values: &[f32], stride: usize, [rows, columns]: [usize; 2]) -> View<'_> {
    View::from_slice_with_strides(values, columns, rows, 1, stride)
}

/// `sums += factor · left · right`, where `sums` is exactly the size of the product.
pub(crate) fn add_product(sums: &mut [f32], factor: f32, left: View<'_>, right: View<'_>) {
    if left.ncols() == 0 {
        return;
    }
    let mut sums = ViewMut::from_slice_with_strides_mut(sums, left.nrows(), right.ncols(), right.ncols(), 1);
    sums.gemm(factor, &left, &right, 1.0);
}

/// Writes the transpose of a matrix of `shape`. The strides are the distances between the rows of each.
pub(crate) fn transpose(
    from: &[f32],
    from_stride: usize,
    shape: [usize; 2],
    to: &mut [f32],
    to_stride: usize,
) {
    // Rows that are a power of two apart share a cache set, so whole lines are moved, by way of a square.
    const SIDE: usize = 16;
    let [rows, columns] = shape;
    let mut square = [[0.0; SIDE]; SIDE];
    for first_row in (0..rows).step_by(SIDE) {
        let height = SIDE.min(rows - first_row);
        for first_column in (0..columns).step_by(SIDE) {
            let width = SIDE.min(columns - first_column);
            for row in 0..height {
                let values = &from[(first_row + row) * from_stride + first_column..][..width];
                square.iter_mut().zip(values).for_each(|(column, &value)| column[row] = value);
            }
            for (column, values) in square[..width].iter().enumerate() {
                to[(first_column + column) * to_stride + first_row..][..height]
                    .copy_from_slice(&values[..height]);
            }
        }
    }
}

/// Replaces the lower half of a symmetric matrix `H` of side `n` by `L`, where `H = L Lᵀ`.
///
/// ```text
/// for each tile J of columns:
///     S = H[J.., J] − L[J.., ..J] · L[J, ..J]ᵀ
///     L[J, J] = cholesky(S[J])
///     L[below, J] = S[below] · L[J, J]⁻ᵀ
/// ```
pub(crate) fn cholesky(matrix: &mut [f32], n: usize, pool: &mut Pool) -> Result<(), Unusable> {
    // One thread factors each square on the diagonal, so they are kept small.
    const SIDE: usize = TILE / 2;
    for start in (0..n).step_by(SIDE) {
        let side = SIDE.min(n - start);
        let rest = &mut matrix[start * n..];
        let mut tiles: Vec<_> = rest.chunks(SIDE * n).map(|rows| (rows, Vec::new())).collect();
        each(pool, &mut tiles, |(rows, tile)| {
            *tile = rows.chunks(n).flat_map(|row| &row[start..start + side]).copied().collect();
            add_product(
                tile,
                -1.0,
                view(rows, n, [rows.len() / n, start]),
                transposed(rest, n, [side, start]),
            );
        });
        let tiles: Vec<_> = tiles.into_iter().map(|(_, tile)| tile).collect();

        let square = DMatrix::from_row_slice(side, side, &tiles[0]).cast::<f64>();
        let lower = square.cholesky().ok_or(Unusable::NotDefinite)?.unpack();
        let inverse = lower.solve_lower_triangular(&DMatrix::identity(side, side));
        // nalgebra keeps columns together, so read as rows this is the transpose.
        let inverse = inverse.ok_or(Unusable::NotDefinite)?.cast::<f32>();
        let mut tasks: Vec<_> = rest.chunks_mut(SIDE * n).zip(tiles).enumerate().collect();
        each(pool, &mut tasks, |(index, (rows, tile))| {
            let mut solved = vec![0.0; tile.len()];
            if *index == 0 {
                solved.copy_from_slice(lower.transpose().cast::<f32>().as_slice());
            } else {
                let below = view(tile, side, [tile.len() / side, side]);
                add_product(&mut solved, 1.0, below, view(inverse.as_slice(), side, [side, side]));
            }
            for (row, solved) in rows.chunks_mut(n).zip(solved.chunks(side)) {
                row[start..start + side].copy_from_slice(solved);
            }
        });
    }
    Ok(())
}
