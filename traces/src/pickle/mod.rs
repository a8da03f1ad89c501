//! A pickle machine for plain data. It has no way to import or call anything.

mod containers;
mod known_stacks;
mod memo;
pub(crate) mod opcode;
mod window;

use std::io::Read;

use self::containers::{Draft, Shape};
use self::known_stacks::KnownStacks;
use self::memo::Memo;
use self::opcode as op;
use self::window::Window;
use crate::error::excerpt;
use crate::tree::{Builder, Value};
use crate::{FileKind, ReadError, Result, limits};

const FORMAT: &str = "pickle";

pub(crate) fn parse(input: &mut dyn Read, builder: &mut Builder<'_>) -> Result<Value> {
    let mut machine = Machine {
        input: Window::new(input),
        builder,
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Memo::default(),
        drafts: Vec::new(),
        spare_drafts: Vec::new(),
        known_stacks: KnownStacks::new(),
    };
    loop {
        match machine.input.array()? {
            [op::STOP] => return machine.pop(),
            [opcode] => machine.execute(opcode)?,
        }
    }
}

struct Machine<'a, 'p> {
    input: Window<'a>,
    builder: &'a mut Builder<'p>,
    stack: Vec<Value>,
    /// The stack's height at each open `MARK`. Nothing below the last one can be popped.
    marks: Vec<usize>,
    memo: Memo,
    /// What each [`Value::Draft`] names. A draft in use is on the stack exactly once.
    drafts: Vec<Draft>,
    spare_drafts: Vec<usize>,
    known_stacks: KnownStacks,
}

impl Machine<'_, '_> {
    #[inline(always)]
    fn execute(&mut self, opcode: u8) -> Result<()> {
        let value = match opcode {
            op::BINGET => self.recall::<1>()?,
            op::LONG_BINGET => self.recall::<4>()?,
            op::BININT1 => Value::Unsigned(self.input.unsigned::<1>()?),
            op::BININT2 => Value::Unsigned(self.input.unsigned::<2>()?),
            op::BININT => Value::integer(i32::from_le_bytes(self.input.array()?).into()),
            op::LONG1 => long(self.input.counted::<1>()?),
            op::SHORT_BINUNICODE | op::SHORT_BINSTRING => {
                self.builder.text(self.input.counted::<1>()?)?
            }
            op::EMPTY_DICT => self.open(Shape::Dict)?,
            op::EMPTY_LIST | op::EMPTY_SET => self.open(Shape::List)?,
            op::MEMOIZE => return self.memoize(self.memo.next_index()),
            op::MARK => return self.mark(),
            op::SETITEMS => return self.marked().and_then(|start| self.set_items(start)),
            op::APPENDS | op::ADDITEMS => {
                return self.marked().and_then(|start| self.append_items(start));
            }
            _ => return self.execute_rare(opcode),
        };
        self.push(value)
    }

    fn execute_rare(&mut self, opcode: u8) -> Result<()> {
        let value = match opcode {
            op::NONE => Value::None,
            op::NEWTRUE => Value::True,
            op::NEWFALSE => Value::False,
            op::BINFLOAT => Value::Float(u64::from_be_bytes(self.input.array()?)),
            op::LONG4 => long(self.input.counted::<4>()?),
            op::INT | op::LONG => self.decimal()?,
            op::BINUNICODE | op::BINSTRING => self.builder.text(self.input.counted::<4>()?)?,
            op::BINUNICODE8 => self.builder.text(self.input.counted::<8>()?)?,
            op::SHORT_BINBYTES => self.input.counted::<1>().map(|_| Value::Bytes)?,
            op::BINBYTES => self.input.counted::<4>().map(|_| Value::Bytes)?,
            op::BINBYTES8 | op::BYTEARRAY8 => self.input.counted::<8>().map(|_| Value::Bytes)?,
            op::EMPTY_TUPLE => Value::EMPTY_LIST,
            op::DUP => self.top().and_then(|top| self.resolve(top))?,
            _ => return self.rare_command(opcode),
        };
        self.push(value)
    }

    /// The remaining opcodes, which do something other than push a value.
    fn rare_command(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            op::PROTO => match self.input.array()? {
                [2..=5] => Ok(()),
                _ => Err(FileKind::UnsupportedPickle.into()),
            },
            // Frames are only a hint for buffering.
            op::FRAME => self.input.take(8).map(drop),
            op::BINPUT => self.input.unsigned::<1>().and_then(|index| self.put(index)),
            op::LONG_BINPUT => self.input.unsigned::<4>().and_then(|index| self.put(index)),
            op::APPEND => self.last(1).and_then(|start| self.append_items(start)),
            op::SETITEM => self.last(2).and_then(|start| self.set_items(start)),
            op::TUPLE1 | op::TUPLE2 | op::TUPLE3 => {
                let start = self.last(usize::from(opcode - op::TUPLE1) + 1)?;
                self.collect(start, Shape::List)
            }
            op::TUPLE | op::FROZENSET | op::LIST => {
                self.marked().and_then(|start| self.collect(start, Shape::List))
            }
            op::DICT => self.marked().and_then(|start| self.collect(start, Shape::Dict)),
            op::POP if self.last(1).is_ok() => self.pop().map(drop),
            op::POP | op::POP_MARK => {
                let start = self.marked()?;
                self.close_from(start)?;
                self.stack.truncate(start);
                Ok(())
            }
            _ => Err(self.refusal(opcode)?),
        }
    }

    /// Why an opcode that plain data never needs is refused.
    fn refusal(&mut self, opcode: u8) -> Result<ReadError> {
        let (module, name) = match opcode {
            op::GLOBAL | op::INST => (excerpt(&self.input.line()?), excerpt(&self.input.line()?)),
            op::STACK_GLOBAL => {
                let (name, module) = (self.pop()?, self.pop()?);
                match (self.builder.text_of(module), self.builder.text_of(name)) {
                    (Some(module), Some(name)) => (excerpt(module), excerpt(name)),
                    _ => return Ok(self.damaged("an import with no name")),
                }
            }
            op::EXT1 | op::EXT2 | op::EXT4 => {
                return Ok(FileKind::ImportingPickle("a registered extension".into()).into());
            }
            op::PERSID | op::BINPERSID | op::NEXT_BUFFER => {
                return Ok(FileKind::OtherPickle("objects that are stored elsewhere".into()).into());
            }
            _ => return Ok(self.damaged(&format!("the unexpected opcode {opcode:#04x}"))),
        };
        Ok(FileKind::ImportingPickle(format!("{module}.{name}")).into())
    }

    #[cold]
    fn damaged(&self, problem: &str) -> ReadError {
        let problem = format!("it has {problem} near byte {}", self.input.offset());
        ReadError::Damaged { format: FORMAT, problem }
    }

    #[inline(always)]
    fn push(&mut self, value: Value) -> Result<()> {
        if self.stack.len() == self.stack.capacity() {
            self.builder.check_loose_values(self.stack.len())?;
        }
        self.stack.push(value);
        Ok(())
    }

    /// Where the top `count` values start.
    #[inline]
    fn last(&self, count: usize) -> Result<usize> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let start = self.stack.len().checked_sub(count).filter(|&start| start >= floor);
        start.ok_or_else(|| self.damaged("an opcode with too few values"))
    }

    /// Closes the last mark, and tells where the values above it start.
    #[inline]
    fn marked(&mut self) -> Result<usize> {
        self.marks.pop().ok_or_else(|| self.damaged("the end of a group that never began"))
    }

    #[inline]
    fn top(&self) -> Result<Value> {
        Ok(self.stack[self.last(1)?])
    }

    fn pop(&mut self) -> Result<Value> {
        let start = self.last(1)?;
        self.close_from(start)?;
        Ok(self.stack.remove(start))
    }

    #[inline]
    fn mark(&mut self) -> Result<()> {
        if self.take_known_stack()? {
            return Ok(());
        }
        self.marks.push(self.stack.len());
        limits::NESTING.check(self.marks.len())
    }

    #[inline(always)]
    fn recall<const N: usize>(&mut self) -> Result<Value> {
        let index = self.input.unsigned::<N>()? as usize;
        match self.memo.get(index) {
            Some(draft @ Value::Draft(_)) => self.resolve(draft),
            Some(value) => Ok(value),
            None => Err(self.damaged("a reference to a value that it never stored")),
        }
    }

    fn put(&mut self, index: u64) -> Result<()> {
        // Picklers count up from 0 or 1, and every entry takes bytes to write.
        if index > self.input.offset() + (1 << 16) {
            return Err(self.damaged("a memo index past the limit for its length"));
        }
        self.memoize(index as usize)
    }

    #[inline]
    fn memoize(&mut self, index: usize) -> Result<()> {
        limits::memo_entries_in(self.builder.input_bytes()).check(index)?;
        let mut value = self.top()?;
        match value {
            Value::Text(_) => {}
            Value::Draft(draft) => value = self.memoize_draft(draft as usize, index)?,
            _ => self.builder.check_loose_values(self.memo.unpacked_count())?,
        }
        if self.memo.put(index, value)? {
            self.known_stacks.clear();
        }
        Ok(())
    }

    /// An integer as text, which Python 2 writes for 64-bit values even in protocol 2.
    fn decimal(&mut self) -> Result<Value> {
        let number = self.input.line()?.trim_end_matches('L').parse();
        number.map(Value::integer).map_err(|_| self.damaged("a malformed integer"))
    }
}

/// A little-endian two's complement integer.
#[inline]
fn long(bytes: &[u8]) -> Value {
    let fold = |sign: i128| bytes.iter().rfold(sign, |high, &byte| high << 8 | i128::from(byte));
    match bytes.last() {
        _ if bytes.len() > 16 => Value::Huge,
        Some(0x80..) => Value::integer(fold(-1)),
        _ => Value::integer(fold(0)),
    }
}
