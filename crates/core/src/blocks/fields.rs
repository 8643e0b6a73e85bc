//! Moves the fields of a run out of a block, or into one.

use half::f16;

use super::{RUN, Run, Scale};

const EACH_BYTE: u64 = 0x0101_0101_0101_0101;
/// The bit of a code that [`Fields::signs`] gives.
const SIGN_BIT: usize = 3;

/// Consecutive bits of a block, within two bytes.
#[derive(Clone, Copy)]
pub(crate) struct Bits {
    byte: usize,
    shift: usize,
    len: usize,
}

/// The `len` bits that start `shift` bits into the little-endian number at `byte`.
#[inline(always)]
pub(crate) const fn bits(byte: usize, shift: usize, len: usize) -> Bits {
    Bits { byte: byte + shift / 8, shift: shift % 8, len }
}

impl Bits {
    #[inline(always)]
    fn mask(self) -> u32 {
        (1 << self.len) - 1
    }
}

/// What a block holds in place of a sub-scale.
#[derive(Clone, Copy)]
pub(crate) enum Stored {
    AsItIs,
    Plus32,
    /// `s`, for the sub-scale `2s + 1`.
    HalfOfOdd,
}

/// A code book. Each entry is a little-endian `u16` that holds the codes of `len` values, the first in
/// its lowest bits. The entries are in ascending order.
#[derive(Clone, Copy)]
pub(crate) struct Book {
    len: usize,
    entries: &'static [[u8; 2]],
}

impl Book {
    pub const fn new(len: usize, bytes: &'static [u8]) -> Self {
        Self { len, entries: bytes.as_chunks().0 }
    }

    #[inline(always)]
    fn code_bits(self) -> usize {
        16 / self.len
    }
}

/// The fields that a run can have. Each method is told where the block keeps one, as a byte `at` or as
/// `pieces` of a number, the lowest first.
pub(crate) trait Fields {
    /// The `f16` scale.
    #[inline(always)]
    fn scale(&mut self, at: usize) {
        self.scale_in_pieces([bits(at, 0, 16)]);
    }
    fn scale_in_pieces<const N: usize>(&mut self, pieces: [Bits; N]);
    /// The `f32` scale.
    fn single_scale(&mut self, at: usize);
    /// The `f16` minimum.
    fn min(&mut self, at: usize);
    /// The sub-scale of a half of the run. The first half's serves both, unless the second follows.
    fn sub_scale<const N: usize>(&mut self, group: usize, stored: Stored, pieces: [Bits; N]);
    /// The same for the factor of the minimum, which is stored with its sign reversed.
    fn sub_min<const N: usize>(&mut self, group: usize, pieces: [Bits; N]);

    /// Some bits of every code, from its bit `to` up: `first` for code 0, and the same bits of the 31
    /// bytes that follow for the others.
    fn plane(&mut self, to: usize, first: Bits);
    /// 16 bytes: byte `j` has the low four bits of code `j`, and above them those of code `j + 16`.
    fn nibbles(&mut self, at: usize);
    /// A `u32` whose bit `j` is the fifth bit of code `j`.
    fn fifth_bits(&mut self, at: usize);
    /// 32 codes, each less 128.
    fn signed_bytes(&mut self, at: usize);

    /// The index of the entry of `book` that gives the run's `place`th few codes their low bits.
    fn entry<const N: usize>(&mut self, place: usize, book: Book, index: [Bits; N]);
    /// Bit 3 of the run's `place`th eight codes: eight bits; or seven, with the eighth making their sum
    /// even; or one for all.
    fn signs(&mut self, place: usize, signs: Bits);
}

/// Byte `j` of the result is bit `j` of `byte`.
#[inline(always)]
fn spread(byte: u8) -> u64 {
    // Byte j keeps bit j; adding 127 carries any set bit up to bit 7.
    let picked = (u64::from(byte) * EACH_BYTE) & 0x8040_2010_0804_0201;
    ((picked + 127 * EACH_BYTE) >> 7) & EACH_BYTE
}

/// Bit `j` of the result is the low bit of byte `j`.
#[inline(always)]
fn gather(bytes: u64) -> u8 {
    // The product moves the low bit of byte j to bit 56 + j.
    ((bytes & EACH_BYTE).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8
}

/// The `index`th eight of `bytes`.
#[inline(always)]
fn eight(bytes: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(bytes.as_chunks().0[index])
}

/// Sets `bits` in the `index`th eight of `bytes`.
#[inline(always)]
fn set_in_eight(bytes: &mut [u8], index: usize, bits: u64) {
    bytes.as_chunks_mut().0[index] = (eight(bytes, index) | bits).to_le_bytes();
}

/// Fills in a run from a block.
pub(crate) struct Reader<'a> {
    bytes: &'a [u8],
    pub run: Run,
}

impl<'a> Reader<'a> {
    #[inline(always)]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, run: Run::ZERO }
    }

    #[inline(always)]
    fn number<const N: usize>(&self, pieces: [Bits; N]) -> u32 {
        let mut number = 0;
        for piece in pieces.into_iter().rev() {
            let next = self.bytes.get(piece.byte + 1).copied().unwrap_or(0);
            let pair = u32::from(u16::from_le_bytes([self.bytes[piece.byte], next]));
            number = (number << piece.len) | ((pair >> piece.shift) & piece.mask());
        }
        number
    }
}

impl Fields for Reader<'_> {
    #[inline(always)]
    fn scale_in_pieces<const N: usize>(&mut self, pieces: [Bits; N]) {
        self.run.scale = Scale::Half(f16::from_bits(self.number(pieces) as u16));
    }

    #[inline(always)]
    fn single_scale(&mut self, at: usize) {
        self.run.scale = Scale::Single(f32::from_bits(self.number([bits(at, 0, 16), bits(at, 16, 16)])));
    }

    #[inline(always)]
    fn min(&mut self, at: usize) {
        self.run.min = f16::from_bits(self.number([bits(at, 0, 16)]) as u16);
    }

    #[inline(always)]
    fn sub_scale<const N: usize>(&mut self, group: usize, stored: Stored, pieces: [Bits; N]) {
        let number = self.number(pieces) as i8;
        self.run.sub_scales[group..].fill(match stored {
            Stored::AsItIs => number,
            Stored::Plus32 => number - 32,
            Stored::HalfOfOdd => 2 * number + 1,
        });
    }

    #[inline(always)]
    fn sub_min<const N: usize>(&mut self, group: usize, pieces: [Bits; N]) {
        let number = self.number(pieces) as i8;
        self.run.sub_mins[group..].fill(-number);
    }

    #[inline(always)]
    fn plane(&mut self, to: usize, first: Bits) {
        let bytes = &self.bytes[first.byte..][..RUN];
        for index in 0..4 {
            let bits = (eight(bytes, index) >> first.shift) & (EACH_BYTE * u64::from(first.mask()));
            set_in_eight(&mut self.run.codes, index, bits << to);
        }
    }

    #[inline(always)]
    fn nibbles(&mut self, at: usize) {
        let bytes = &self.bytes[at..][..RUN / 2];
        for index in 0..4 {
            let nibbles = (eight(bytes, index % 2) >> (index / 2 * 4)) & (15 * EACH_BYTE);
            set_in_eight(&mut self.run.codes, index, nibbles);
        }
    }

    #[inline(always)]
    fn fifth_bits(&mut self, at: usize) {
        for index in 0..4 {
            set_in_eight(&mut self.run.codes, index, spread(self.bytes[at + index]) << 4);
        }
    }

    #[inline(always)]
    fn signed_bytes(&mut self, at: usize) {
        self.run.codes = std::array::from_fn(|index| self.bytes[at + index] ^ 0x80);
    }

    #[inline(always)]
    fn entry<const N: usize>(&mut self, place: usize, book: Book, index: [Bits; N]) {
        let mut entry = u16::from_le_bytes(book.entries[self.number(index) as usize]);
        for code in &mut self.run.codes[place * book.len..][..book.len] {
            *code |= entry as u8 & ((1 << book.code_bits()) - 1);
            entry >>= book.code_bits();
        }
    }

    #[inline(always)]
    fn signs(&mut self, place: usize, signs: Bits) {
        let stored = self.number([signs]);
        let all = match signs.len {
            1 => stored * 0xff,
            7 => stored | ((stored.count_ones() % 2) << 7),
            _ => stored,
        };
        set_in_eight(&mut self.run.codes, place, spread(all as u8) << SIGN_BIT);
    }
}

/// Sets a run's bits in a block, where they must be zeros. Runs set the fields that they share alike.
pub(crate) struct Writer<'a> {
    pub run: &'a Run,
    pub bytes: &'a mut [u8],
}

impl Writer<'_> {
    #[inline(always)]
    fn number<const N: usize>(&mut self, mut number: u32, pieces: [Bits; N]) {
        for piece in pieces {
            let [low, high, ..] = ((number & piece.mask()) << piece.shift).to_le_bytes();
            self.bytes[piece.byte] |= low;
            if piece.shift + piece.len > 8 {
                self.bytes[piece.byte + 1] |= high;
            }
            number >>= piece.len;
        }
    }

    #[inline(always)]
    fn scale_bits(&self) -> u32 {
        match self.run.scale {
            Scale::Half(scale) => scale.to_bits().into(),
            Scale::Single(scale) => scale.to_bits(),
        }
    }
}

impl Fields for Writer<'_> {
    #[inline(always)]
    fn scale_in_pieces<const N: usize>(&mut self, pieces: [Bits; N]) {
        self.number(self.scale_bits(), pieces);
    }

    #[inline(always)]
    fn single_scale(&mut self, at: usize) {
        self.number(self.scale_bits(), [bits(at, 0, 16), bits(at, 16, 16)]);
    }

    #[inline(always)]
    fn min(&mut self, at: usize) {
        self.number(self.run.min.to_bits().into(), [bits(at, 0, 16)]);
    }

    #[inline(always)]
    fn sub_scale<const N: usize>(&mut self, group: usize, stored: Stored, pieces: [Bits; N]) {
        let sub_scale = i32::from(self.run.sub_scales[group]);
        let number = match stored {
            Stored::AsItIs => sub_scale,
            Stored::Plus32 => sub_scale + 32,
            Stored::HalfOfOdd => sub_scale / 2,
        };
        self.number(number as u32, pieces);
    }

    #[inline(always)]
    fn sub_min<const N: usize>(&mut self, group: usize, pieces: [Bits; N]) {
        self.number(self.run.sub_mins[group].unsigned_abs().into(), pieces);
    }

    #[inline(always)]
    fn plane(&mut self, to: usize, first: Bits) {
        let bytes = &mut self.bytes[first.byte..][..RUN];
        for index in 0..4 {
            let bits = (eight(&self.run.codes, index) >> to) & (EACH_BYTE * u64::from(first.mask()));
            set_in_eight(bytes, index, bits << first.shift);
        }
    }

    #[inline(always)]
    fn nibbles(&mut self, at: usize) {
        let bytes = &mut self.bytes[at..][..RUN / 2];
        for index in 0..4 {
            let nibbles = eight(&self.run.codes, index) & (15 * EACH_BYTE);
            set_in_eight(bytes, index % 2, nibbles << (index / 2 * 4));
        }
    }

    #[inline(always)]
    fn fifth_bits(&mut self, at: usize) {
        for index in 0..4 {
            self.bytes[at + index] = gather(eight(&self.run.codes, index) >> 4);
        }
    }

    #[inline(always)]
    fn signed_bytes(&mut self, at: usize) {
        self.bytes[at..][..RUN].copy_from_slice(&self.run.codes.map(|code| code ^ 0x80));
    }

    fn entry<const N: usize>(&mut self, place: usize, book: Book, index: [Bits; N]) {
        let mut entry = 0;
        for code in self.run.codes[place * book.len..][..book.len].iter().rev() {
            entry = (entry << book.code_bits()) | u16::from(code & !(1 << SIGN_BIT));
        }
        let found = book.entries.binary_search_by_key(&entry, |&bytes| u16::from_le_bytes(bytes));
        self.number(found.expect("the codes were read from this book") as u32, index);
    }

    #[inline(always)]
    fn signs(&mut self, place: usize, signs: Bits) {
        self.number(gather(eight(&self.run.codes, place) >> SIGN_BIT).into(), [signs]);
    }
}
