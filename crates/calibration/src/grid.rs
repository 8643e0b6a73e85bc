//! The values that a type can store for a group: `step · level + offset`, for each whole level in a range.

use std::{array, ops::RangeInclusive};

use half::f16;
use redpoll_core::{
    Coding, DType,
    blocks::{Blocks, RUN, Run, Scale},
    quantize::{larger, reciprocal, round, smaller},
    rotated::{CHUNK, CHUNK_GROUPS, GROUP, Group, Rotated},
};

/// How many steps a group's least and greatest values may lie beyond the ends of a grid that has a minimum.
const OVERHANGS: [f32; 4] = [-0.45, -0.1, 0.3, 0.8];

/// How one type's groups are stored.
pub(crate) struct Grid {
    /// Values that share a step.
    pub group: usize,
    pub levels: RangeInclusive<f32>,
    storage: Storage,
    has_minimum: bool,
    /// If a step is a whole multiple of a unit, the multiples that there are.
    multiples: Option<RangeInclusive<f32>>,
    /// Without a minimum: the levels at which to try putting a group's extreme.
    reaches: Vec<f32>,
}

enum Storage {
    Blocks(Blocks),
    Rotated(Rotated),
}

/// A group's step and offset, or the units that those are multiples of.
#[derive(Clone, Copy, Default)]
pub(crate) struct Line {
    pub step: f32,
    pub offset: f32,
}

impl Grid {
    pub fn of(dtype: DType) -> Self {
        match Rotated::of(dtype) {
            Some(rotated) => Self::rotated(rotated),
            None => Self::blocks(Blocks::of(dtype)),
        }
    }

    fn rotated(rotated: Rotated) -> Self {
        let zero = f32::from(rotated.zero());
        let sub_scales = rotated.sub_scales();
        Self {
            group: GROUP,
            levels: -zero..=zero - 1.0,
            storage: Storage::Rotated(rotated),
            has_minimum: false,
            multiples: Some(f32::from(*sub_scales.start())..=f32::from(*sub_scales.end())),
            reaches: match rotated.bits {
                4 => vec![-7.3, -7.9, -8.5, -9.2, -9.9, -10.6, 6.9, 7.5, 8.1, 8.8, 9.5],
                5 => vec![-13.5, -15.5, -17.5, -20.0, 13.5, 15.5, 17.5],
                _ => vec![127.0],
            },
        }
    }

    fn blocks(blocks: Blocks) -> Self {
        let coding = blocks.coding;
        let zero = f32::from(coding.zero());
        let multiples = if coding.has_minimum() { 0.0..=63.0 } else { -128.0..=127.0 };
        Self {
            group: RUN / coding.scales.groups(),
            // Not −128: ggml's x86 kernels flip signs within a byte.
            levels: larger(-zero, -127.0)..=((1 << coding.bits) - 1) as f32 - zero,
            storage: Storage::Blocks(blocks),
            has_minimum: coding.has_minimum(),
            multiples: coding.scales.are_nested().then_some(multiples),
            reaches: reaches(coding),
        }
    }

    /// Values that share their units.
    pub fn block(&self) -> usize {
        match self.storage {
            Storage::Blocks(blocks) => blocks.coding.block_len(),
            Storage::Rotated(_) => CHUNK,
        }
    }

    /// The units of a `block`. They must be chosen before feedback moves its values, so they leave some room.
    pub fn units(&self, block: &[f32]) -> Line {
        const ROOM: f32 = 1.1;
        let Some(multiples) = &self.multiples else { return Line::default() };
        if let Storage::Rotated(rotated) = self.storage {
            return Line { step: ROOM * rotated.reaching_scale(block), offset: 0.0 };
        }
        let mut most = Line::default();
        for group in block.chunks(self.group) {
            let least = group.iter().copied().fold(0.0, smaller);
            let greatest = group.iter().copied().fold(0.0, larger);
            let span = if self.has_minimum { greatest - least } else { larger(greatest, -least) };
            most = Line {
                step: larger(most.step, span / self.levels.end()),
                offset: larger(most.offset, -least),
            };
        }
        let unit = |most: f32| half_at_least(ROOM * most / multiples.end());
        Line { step: unit(most.step), offset: if self.has_minimum { unit(most.offset) } else { 0.0 } }
    }

    /// How many lines [`Grid::candidate`] has for a group.
    pub fn candidates(&self) -> usize {
        if self.has_minimum { OVERHANGS.len().pow(2) } else { self.reaches.len() }
    }

    /// A line that can be stored, for a group whose values go from `least` to `greatest`.
    #[inline]
    pub fn candidate(&self, index: usize, least: f32, greatest: f32, units: Line) -> Line {
        if !self.has_minimum {
            let extreme = if -least > greatest { least } else { greatest };
            return Line { step: self.stored(extreme / self.reaches[index], units.step), offset: 0.0 };
        }
        let below = OVERHANGS[index / OVERHANGS.len()];
        let above = OVERHANGS[index % OVERHANGS.len()];
        // The multiples of an offset all have one sign.
        let least = if self.multiples.is_some() { smaller(least, 0.0) } else { least };
        let ideal = (greatest - least) / (self.levels.end() + below + above);
        let step = self.stored(ideal, units.step);
        // The offset makes up for the rounded step, so that the middle of the grid stays put.
        let offset = least + below * ideal + (ideal - step) * self.levels.end() / 2.0;
        Line { step, offset: -self.stored(-offset, units.offset) }
    }

    /// The nearest factor to `ideal` that can be stored.
    #[inline]
    fn stored(&self, ideal: f32, unit: f32) -> f32 {
        let Some(multiples) = &self.multiples else {
            return f16::from_f32(ideal.clamp(f16::MIN.into(), f16::MAX.into())).to_f32();
        };
        let multiple = round(smaller(larger(ideal * reciprocal(unit), *multiples.start()), *multiples.end()));
        // With a step of zero, a small group would be lost whole.
        unit * if multiple == 0.0 && !self.has_minimum { 1.0 } else { multiple }
    }

    /// Writes a zeroed `row` from each value's level, each group's line and each block's units.
    pub fn write(&self, levels: &[i8], lines: &[Line], units: &[Line], row: &mut [u8]) {
        let multiple = |factor: f32, unit: f32| round(factor * reciprocal(unit)) as i8;
        match self.storage {
            Storage::Rotated(rotated) => {
                units.iter().enumerate().for_each(|(chunk, unit)| rotated.set_scale(row, chunk, unit.step));
                for (index, (levels, line)) in levels.as_chunks().0.iter().zip(lines).enumerate() {
                    let codes = levels.map(|level| rotated.zero().wrapping_add_signed(level));
                    let sub_scale = multiple(line.step, units[index / CHUNK_GROUPS].step);
                    rotated.write(&Group { codes, sub_scale }, row, index);
                }
            }
            Storage::Blocks(blocks) => {
                let groups = RUN / self.group;
                for (index, (levels, lines)) in
                    levels.as_chunks().0.iter().zip(lines.chunks(groups)).enumerate()
                {
                    let mut run = Run::ZERO;
                    run.codes = levels.map(|level| blocks.coding.zero().wrapping_add_signed(level));
                    let mut outer = lines[0];
                    if self.multiples.is_some() {
                        outer = units[index / blocks.coding.scales.block_runs()];
                        run.sub_scales =
                            array::from_fn(|half| multiple(lines[half % groups].step, outer.step));
                        run.sub_mins = [multiple(lines[0].offset, outer.offset); 2];
                    }
                    run.scale = Scale::Half(f16::from_f32(outer.step));
                    run.min = f16::from_f32(outer.offset);
                    blocks.write(&run, row, index);
                }
            }
        }
    }
}

/// The lowest level has no opposite, so most trials put the extreme on that side.
fn reaches(coding: Coding) -> Vec<f32> {
    let zero = f32::from(coding.zero());
    let around = |middle: f32, count: usize| {
        let spread = 0.6 / zero.sqrt();
        (0..count).map(move |index| middle * (1.0 + spread * (2.0 * index as f32 / (count - 1) as f32 - 1.0)))
    };
    if coding.bits == 8 {
        vec![127.0, 124.0, 121.0]
    } else {
        around(-zero, 14).chain(around(zero - 1.0, 4)).collect()
    }
}

/// Units are often subnormal, where rounding down would put the largest step well out of reach.
fn half_at_least(x: f32) -> f32 {
    let nearest = f16::from_f32(x);
    f16::from_bits(nearest.to_bits() + u16::from(nearest.to_f32() < x)).to_f32()
}
