//! Writes pickle opcodes, keeping to those that PyTorch's in-browser viewer understands.

use std::io::{self, Write};

use crate::pickle::opcode as op;

/// Writes one pickle, value by value. The caller decides which values are written only once.
#[derive(Debug)]
pub struct PickleWriter<W> {
    output: W,
    memo_length: u32,
}

impl<W: Write> PickleWriter<W> {
    /// How many of a list's items go between a [`Self::mark`] and an [`Self::append_to_list`]. It is
    /// Python's own number, and keeps a reader's stack short.
    pub const BATCH_ITEMS: usize = 1000;

    /// Begins a pickle of protocol 4, since the viewer refuses 5. `output` should be buffered.
    pub fn begin(mut output: W) -> io::Result<Self> {
        output.write_all(&[op::PROTO, 4])?;
        Ok(Self { output, memo_length: 0 })
    }

    /// Ends the pickle, and flushes the output.
    pub fn end(&mut self) -> io::Result<()> {
        self.output.write_all(&[op::STOP])?;
        self.output.flush()
    }

    /// Begins a dict. Its keys and values follow in turn.
    pub fn begin_dict(&mut self) -> io::Result<()> {
        self.output.write_all(&[op::EMPTY_DICT, op::MARK])
    }

    /// Ends the dict that was begun last.
    pub fn end_dict(&mut self) -> io::Result<()> {
        self.output.write_all(&[op::SETITEMS])
    }

    /// Writes an empty list.
    pub fn empty_list(&mut self) -> io::Result<()> {
        self.output.write_all(&[op::EMPTY_LIST])
    }

    /// Begins the items of a tuple, or a batch of a list's.
    pub fn mark(&mut self) -> io::Result<()> {
        self.output.write_all(&[op::MARK])
    }

    /// Adds the values since the mark to the list before it.
    pub fn append_to_list(&mut self) -> io::Result<()> {
        self.output.write_all(&[op::APPENDS])
    }

    /// Makes a tuple of the values since the mark.
    pub fn make_tuple(&mut self) -> io::Result<()> {
        self.output.write_all(&[op::TUPLE])
    }

    /// Makes a tuple of the last two values.
    pub fn make_pair(&mut self) -> io::Result<()> {
        self.output.write_all(&[op::TUPLE2])
    }

    /// Writes `None`.
    pub fn none(&mut self) -> io::Result<()> {
        self.output.write_all(&[op::NONE])
    }

    /// Writes `True` or `False`.
    pub fn flag(&mut self, flag: bool) -> io::Result<()> {
        self.output.write_all(&[if flag { op::NEWTRUE } else { op::NEWFALSE }])
    }

    /// Writes a `float`.
    pub fn float(&mut self, number: f64) -> io::Result<()> {
        self.emit(op::BINFLOAT, &number.to_be_bytes())
    }

    /// Writes an `int`.
    pub fn integer(&mut self, number: impl Into<i128>) -> io::Result<()> {
        let number = number.into();
        let bytes = number.to_le_bytes();
        match number {
            0..=0xff => self.emit(op::BININT1, &bytes[..1]),
            0x100..=0xffff => self.emit(op::BININT2, &bytes[..2]),
            _ if i32::try_from(number).is_ok() => self.emit(op::BININT, &bytes[..4]),
            _ => {
                // One bit more than the magnitude needs, for the sign.
                let length = number.unsigned_abs().ilog2().saturating_add(1) as usize / 8 + 1;
                let bytes = &bytes[..length.min(bytes.len())];
                self.emit(op::LONG1, &[bytes.len() as u8])?;
                self.output.write_all(bytes)
            }
        }
    }

    /// Writes a `str`.
    pub fn string(&mut self, text: &str) -> io::Result<()> {
        let length = u32::try_from(text.len()).map_err(io::Error::other)?;
        self.emit(op::BINUNICODE, &length.to_le_bytes())?;
        self.output.write_all(text.as_bytes())
    }

    /// Has the reader remember the last value. Returns its index for [`Self::recall`].
    pub fn memoize(&mut self) -> io::Result<u32> {
        self.output.write_all(&[op::MEMOIZE])?;
        self.memo_length += 1;
        Ok(self.memo_length - 1)
    }

    /// Writes a remembered value again.
    pub fn recall(&mut self, index: u32) -> io::Result<()> {
        match u8::try_from(index) {
            Ok(index) => self.emit(op::BINGET, &[index]),
            Err(_) => self.emit(op::LONG_BINGET, &index.to_le_bytes()),
        }
    }

    fn emit(&mut self, opcode: u8, argument: &[u8]) -> io::Result<()> {
        self.output.write_all(&[opcode])?;
        self.output.write_all(argument)
    }
}
