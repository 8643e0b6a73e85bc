//! Reads a pickle as data. A call is recorded as its callee's name and arguments; nothing is
//! imported or run.

use std::collections::HashMap;

use crate::{
    error::{Result, ensure, error},
    source::Cursor,
};

/// A table of 100,000 tensors is smaller, and each byte can become an [`Object`].
const MAX_SIZE: usize = 16 << 20;

/// An index into [`Pickle::objects`]. Objects refer to each other by index, so sharing copies
/// nothing, and neither cycles nor deep nesting can exhaust the stack.
pub(super) type Id = usize;

#[derive(Debug)]
pub(super) enum Object<'a> {
    Int(i64),
    Text(&'a str),
    /// A tuple or a list.
    Sequence(Vec<Id>),
    /// A `dict` or an `OrderedDict`: keys and values in turn.
    Dict(Vec<Id>),
    /// A module and a name in it.
    Global(&'a str, &'a str),
    /// A callee and its tuple of arguments.
    Call(Id, Id),
    /// A reference to something outside the pickle.
    Persistent(Id),
    /// A value that no tensor needs: `None`, a boolean, a float, bytes or a huge integer.
    Other,
}

#[derive(Default)]
pub(super) struct Pickle<'a> {
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u32, Id>,
}

impl<'a> Pickle<'a> {
    /// The objects, and the outermost one.
    pub fn parse(bytes: &'a [u8]) -> Result<(Self, Id)> {
        ensure!(bytes.len() <= MAX_SIZE, Unsupported, "data.pkl is larger than {} MiB", MAX_SIZE >> 20);
        let (mut pickle, mut cursor) = (Self::default(), Cursor::new(bytes));
        loop {
            let at = cursor.position();
            let damaged = || error!(Invalid, "data.pkl is damaged or not a table of tensors, at byte {at}");
            match cursor.array().ok_or_else(damaged)? {
                [b'.'] => return pickle.stack.pop().map(|root| (pickle, root)).ok_or_else(damaged),
                [opcode] => pickle.step(opcode, &mut cursor).ok_or_else(damaged)?,
            }
        }
    }

    pub fn get(&self, id: Id) -> &Object<'a> {
        &self.objects[id]
    }

    pub fn text(&self, id: Id) -> Option<&'a str> {
        if let Object::Text(text) = self.get(id) { Some(text) } else { None }
    }

    /// A non-negative integer.
    pub fn size(&self, id: Id) -> Option<usize> {
        if let Object::Int(number) = *self.get(id) { number.try_into().ok() } else { None }
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Object::Sequence(items) = self.get(id) { Some(items) } else { None }
    }

    /// The module, name and arguments of a call.
    pub fn call(&self, id: Id) -> Option<(&'a str, &'a str, &[Id])> {
        let Object::Call(callee, arguments) = *self.get(id) else { return None };
        let Object::Global(module, name) = *self.get(callee) else { return None };
        Some((module, name, self.sequence(arguments)?))
    }

    /// Follows one opcode of protocols 2 to 5, under the names that Python's `pickletools` has.
    fn step(&mut self, opcode: u8, cursor: &mut Cursor<'a>) -> Option<()> {
        let byte = |cursor: &mut Cursor| cursor.array().map(|[byte]| u32::from(byte));
        let text = |cursor: &mut Cursor<'a>, len: u32| str::from_utf8(cursor.take(len as usize)?).ok();
        let object = match opcode {
            // PROTO, FRAME, MARK, and BUILD, which sets attributes such as a state dict's `_metadata`.
            0x80 => return byte(cursor).map(drop),
            0x95 => return cursor.take(8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Some(());
            }
            b'b' => return self.stack.pop().map(drop),
            // BINPUT, LONG_BINPUT, MEMOIZE; BINGET, LONG_BINGET.
            b'q' => return self.remember(byte(cursor)?),
            b'r' => return self.remember(cursor.u32()?),
            0x94 => return self.remember(self.memo.len() as u32),
            b'h' => return self.recall(byte(cursor)?),
            b'j' => return self.recall(cursor.u32()?),
            // APPEND, SETITEM, APPENDS, SETITEMS.
            b'a' => return self.pop(1).and_then(|items| self.extend(items)),
            b's' => return self.pop(2).and_then(|items| self.extend(items)),
            b'e' | b'u' => return self.pop_to_mark().and_then(|items| self.extend(items)),
            // NONE, NEWTRUE, NEWFALSE; BINFLOAT; SHORT_BINBYTES, BINBYTES.
            b'N' | 0x88 | 0x89 => Object::Other,
            b'G' => cursor.take(8).map(|_| Object::Other)?,
            b'C' => byte(cursor).and_then(|len| cursor.take(len as usize)).map(|_| Object::Other)?,
            b'B' => cursor.u32().and_then(|len| cursor.take(len as usize)).map(|_| Object::Other)?,
            // BININT1, BININT2, BININT, LONG1.
            b'K' => Object::Int(byte(cursor)?.into()),
            b'M' => Object::Int(u16::from_le_bytes(cursor.array()?).into()),
            b'J' => Object::Int(i32::from_le_bytes(cursor.array()?).into()),
            0x8a => byte(cursor).and_then(|len| cursor.take(len as usize)).map(long)?,
            // SHORT_BINUNICODE, BINUNICODE.
            0x8c => Object::Text(byte(cursor).and_then(|len| text(cursor, len))?),
            b'X' => Object::Text(cursor.u32().and_then(|len| text(cursor, len))?),
            // EMPTY_TUPLE, EMPTY_LIST; TUPLE1 to TUPLE3; TUPLE; EMPTY_DICT.
            b')' | b']' => Object::Sequence(Vec::new()),
            0x85..=0x87 => Object::Sequence(self.pop(usize::from(opcode - 0x84))?),
            b't' => Object::Sequence(self.pop_to_mark()?),
            b'}' => Object::Dict(Vec::new()),
            // GLOBAL, STACK_GLOBAL; REDUCE, NEWOBJ; BINPERSID.
            b'c' => Object::Global(line(cursor)?, line(cursor)?),
            0x93 => {
                self.pop(2).and_then(|ids| Some(Object::Global(self.text(ids[0])?, self.text(ids[1])?)))?
            }
            b'R' | 0x81 => match self.pop(2)?[..] {
                [callee, _] if matches!(self.get(callee), Object::Global("collections", "OrderedDict")) => {
                    Object::Dict(Vec::new())
                }
                [callee, arguments] => Object::Call(callee, arguments),
                _ => return None,
            },
            b'Q' => Object::Persistent(self.stack.pop()?),
            _ => return None,
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Some(())
    }

    fn remember(&mut self, key: u32) -> Option<()> {
        self.memo.insert(key, *self.stack.last()?);
        Some(())
    }

    fn recall(&mut self, key: u32) -> Option<()> {
        self.stack.push(*self.memo.get(&key)?);
        Some(())
    }

    fn pop(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let mark = self.marks.pop()?;
        self.pop(self.stack.len().checked_sub(mark)?)
    }

    /// Adds `items` to the container on top of the stack.
    fn extend(&mut self, items: Vec<Id>) -> Option<()> {
        match &mut self.objects[*self.stack.last()?] {
            Object::Sequence(held) => held.extend(items),
            Object::Dict(held) if items.len().is_multiple_of(2) => held.extend(items),
            // An instance of some other class, which nothing looks into.
            Object::Call(..) => {}
            _ => return None,
        }
        Some(())
    }
}

fn line<'a>(cursor: &mut Cursor<'a>) -> Option<&'a str> {
    let len = cursor.rest().iter().position(|&byte| byte == b'\n')?;
    str::from_utf8(&cursor.take(len + 1)?[..len]).ok()
}

/// A little-endian two's-complement integer.
fn long(bytes: &[u8]) -> Object<'static> {
    let mut wide = [if bytes.last().is_some_and(|&top| top >= 0x80) { 0xff } else { 0 }; 8];
    let Some(low) = wide.get_mut(..bytes.len()) else { return Object::Other };
    low.copy_from_slice(bytes);
    Object::Int(i64::from_le_bytes(wide))
}
