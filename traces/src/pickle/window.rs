//! A sliding window over the pickle's bytes.

use std::io::Read;

use super::FORMAT;
use crate::{ReadError, Result, limits};

/// Small enough to stay in the processor's cache between being read and being parsed.
const WINDOW_BYTES: usize = 128 << 10;

pub(super) struct Window<'a> {
    input: &'a mut dyn Read,
    buffer: Vec<u8>,
    /// `buffer[start..end]` has been read and not yet taken.
    start: usize,
    end: usize,
    /// Where in the pickle `buffer` begins.
    base_offset: u64,
}

impl<'a> Window<'a> {
    pub fn new(input: &'a mut dyn Read) -> Self {
        Self { input, buffer: vec![0; WINDOW_BYTES], start: 0, end: 0, base_offset: 0 }
    }

    pub fn offset(&self) -> u64 {
        self.base_offset + self.start as u64
    }

    /// The bytes that are at hand, which may be none.
    #[inline]
    pub fn ahead(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    /// Passes over bytes that [`Self::ahead`] has shown.
    #[inline]
    pub fn skip(&mut self, count: usize) {
        self.start += count;
    }

    #[inline]
    pub fn take(&mut self, count: usize) -> Result<&[u8]> {
        if self.end - self.start < count {
            self.refill(count)?;
        }
        self.start += count;
        Ok(&self.buffer[self.start - count..self.start])
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    /// A little-endian number of `N` bytes.
    #[inline]
    pub fn unsigned<const N: usize>(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(self.take(N)?);
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes that follow a length of `N` bytes.
    #[inline]
    pub fn counted<const N: usize>(&mut self) -> Result<&[u8]> {
        let count = usize::try_from(self.unsigned::<N>()?).unwrap_or(usize::MAX);
        limits::STRING_BYTES.check(count)?;
        self.take(count)
    }

    /// A line of text, of which only names and numbers are ever wanted.
    pub fn line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        loop {
            match self.array()? {
                [b'\n'] => return Ok(String::from_utf8_lossy(&line).into_owned()),
                [byte] => line.push(byte),
            }
            limits::STRING_BYTES.check(line.len())?;
        }
    }

    #[cold]
    fn refill(&mut self, count: usize) -> Result<()> {
        self.buffer.copy_within(self.start..self.end, 0);
        self.base_offset += self.start as u64;
        (self.start, self.end) = (0, self.end - self.start);
        let size = count.max(WINDOW_BYTES);
        if self.buffer.len() < size {
            self.buffer.resize(size, 0);
        }
        while self.end < count {
            match self.input.read(&mut self.buffer[self.end..size])? {
                0 => return Err(ReadError::CutOff { format: FORMAT }),
                read => self.end += read,
            }
        }
        Ok(())
    }
}
