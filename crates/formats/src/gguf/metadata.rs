//! GGUF's typed keys and values.

use std::collections::BTreeMap;

use crate::source::Cursor;

/// Values by key, such as `tokenizer.ggml.tokens` and `tokenizer.chat_template`.
pub type Metadata = BTreeMap<String, Value>;

/// A scalar's stored form.
pub(super) trait Scalar: Sized {
    /// `None` if the bytes end, or are not a value of the type.
    fn read(cursor: &mut Cursor) -> Option<Self>;
    fn write(&self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($number:ty),+) => {$(
        impl Scalar for $number {
            fn read(cursor: &mut Cursor) -> Option<Self> {
                cursor.array().map(Self::from_le_bytes)
            }

            fn write(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )+};
}

numbers!(u8, i8, u16, i16, u32, i32, f32, u64, i64, f64);

impl Scalar for bool {
    fn read(cursor: &mut Cursor) -> Option<Self> {
        u8::read(cursor).map(|byte| byte != 0)
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.push((*self).into());
    }
}

impl Scalar for String {
    fn read(cursor: &mut Cursor) -> Option<Self> {
        let len = cursor.size()?;
        Some(str::from_utf8(cursor.take(len)?).ok()?.to_owned())
    }

    fn write(&self, out: &mut Vec<u8>) {
        (self.len() as u64).write(out);
        out.extend(self.as_bytes());
    }
}

const ARRAY_ID: u32 = 9;

macro_rules! types {
    ($($id:literal $name:ident $scalar:ty),+) => {
        /// A value under its stored type, which llama.cpp insists on.
        #[derive(Clone, Debug, PartialEq)]
        #[allow(missing_docs)]
        pub enum Value {
            $($name($scalar),)+
            Array(Array),
        }

        /// Scalars of one type.
        #[derive(Clone, Debug, PartialEq)]
        #[allow(missing_docs)]
        pub enum Array {
            $($name(Vec<$scalar>),)+
        }

        impl Value {
            /// Reads a type id and a value of it. Arrays grow as they are read, so a false length
            /// costs no more memory than the file has bytes to back.
            pub(super) fn read(cursor: &mut Cursor) -> Option<Self> {
                match cursor.u32()? {
                    $($id => Scalar::read(cursor).map(Self::$name),)+
                    ARRAY_ID => {
                        let (id, len) = (cursor.u32()?, cursor.size()?);
                        Some(Self::Array(match id {
                            $($id => Array::$name((0..len).map(|_| Scalar::read(cursor)).collect::<Option<_>>()?),)+
                            _ => return None,
                        }))
                    }
                    _ => None,
                }
            }

            pub(super) fn write(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$name(scalar) => {
                        u32::write(&$id, out);
                        scalar.write(out);
                    })+
                    $(Self::Array(Array::$name(scalars)) => {
                        ARRAY_ID.write(out);
                        u32::write(&$id, out);
                        (scalars.len() as u64).write(out);
                        scalars.iter().for_each(|scalar| scalar.write(out));
                    })+
                }
            }
        }

        $(
            impl From<$scalar> for Value {
                fn from(scalar: $scalar) -> Self {
                    Self::$name(scalar)
                }
            }

            impl From<Vec<$scalar>> for Value {
                fn from(scalars: Vec<$scalar>) -> Self {
                    Self::Array(Array::$name(scalars))
                }
            }
        )+
    };
}

types!(
    0 U8 u8, 1 I8 i8, 2 U16 u16, 3 I16 i16, 4 U32 u32, 5 I32 i32, 6 F32 f32, 7 Bool bool, 8 String String,
    10 U64 u64, 11 I64 i64, 12 F64 f64
);

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}

impl Value {
    /// An integer of any width, unless it is negative.
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Self::U8(number) => Some(number.into()),
            Self::U16(number) => Some(number.into()),
            Self::U32(number) => Some(number.into()),
            Self::U64(number) => Some(number),
            Self::I8(number) => number.try_into().ok(),
            Self::I16(number) => number.try_into().ok(),
            Self::I32(number) => number.try_into().ok(),
            Self::I64(number) => number.try_into().ok(),
            _ => None,
        }
    }

    /// A float of either width, or what [`as_u64`](Self::as_u64) accepts.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::F32(number) => Some(number.into()),
            Self::F64(number) => Some(number),
            _ => self.as_u64().map(|number| number as f64),
        }
    }

    /// A boolean.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(flag) = self { Some(*flag) } else { None }
    }

    /// A string.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    /// An array of strings, such as the tokens or merges.
    pub fn as_strings(&self) -> Option<&[String]> {
        if let Self::Array(Array::String(texts)) = self { Some(texts) } else { None }
    }

    /// An array of `f32`, such as the tokens' scores.
    pub fn as_f32s(&self) -> Option<&[f32]> {
        if let Self::Array(Array::F32(numbers)) = self { Some(numbers) } else { None }
    }

    /// An array of `i32`, such as the tokens' types.
    pub fn as_i32s(&self) -> Option<&[i32]> {
        if let Self::Array(Array::I32(numbers)) = self { Some(numbers) } else { None }
    }
}
