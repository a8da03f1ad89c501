//! A cache of the stacks that the pickle has listed before.
//!
//! Most of a snapshot's bytes are lists of references to frames, and a few thousand such lists
//! recur. The same bytes mean the same stack for as long as no memo entry is replaced.

use rustc_hash::FxHashMap;

use super::opcode::{APPENDS, BINGET, LONG_BINGET, SETITEMS};
use crate::tree::Value;

const MAX_CACHED_BYTES: usize = 16 << 20;
const MAX_GUESSED_BYTES: usize = 2048;

pub(super) struct KnownStacks {
    /// By the bytes of their references.
    stacks: FxHashMap<Box<[u8]>, Value>,
    cached_bytes: usize,
    end_of_event: memchr::memmem::Finder<'static>,
}

impl KnownStacks {
    pub fn new() -> Self {
        let end_of_event = memchr::memmem::Finder::new(&[APPENDS, SETITEMS]);
        Self { stacks: FxHashMap::default(), cached_bytes: 0, end_of_event }
    }

    /// The stack that `bytes` begins with, and the length of its references, found by guessing
    /// that the list is the last thing in its dict. A wrong guess matches no known list.
    #[inline]
    pub fn guess(&self, bytes: &[u8]) -> Option<(Value, usize)> {
        let length = self.end_of_event.find(&bytes[..bytes.len().min(MAX_GUESSED_BYTES)])?;
        Some((self.get(&bytes[..length])?, length))
    }

    pub fn get(&self, references: &[u8]) -> Option<Value> {
        self.stacks.get(references).copied()
    }

    /// Remembers a list of references that [`Self::get`] did not know.
    pub fn add(&mut self, references: &[u8], stack: Value) {
        if self.cached_bytes > MAX_CACHED_BYTES {
            self.clear();
        }
        self.cached_bytes += references.len();
        self.stacks.insert(references.into(), stack);
    }

    pub fn clear(&mut self) {
        (self.stacks, self.cached_bytes) = Default::default();
    }
}

/// The memo index that `bytes` begins with a reference to, and the bytes after it.
#[inline]
pub(super) fn reference(bytes: &[u8]) -> Option<(usize, &[u8])> {
    match *bytes {
        [BINGET, index, ref rest @ ..] => Some((index.into(), rest)),
        [LONG_BINGET, a, b, c, d, ref rest @ ..] => {
            Some((u32::from_le_bytes([a, b, c, d]) as usize, rest))
        }
        _ => None,
    }
}

/// The references that `bytes` begins with, if nothing else comes before an `APPENDS`.
pub(super) fn leading_references(bytes: &[u8]) -> Option<&[u8]> {
    let mut rest = bytes;
    while let Some((_, after)) = reference(rest) {
        rest = after;
    }
    (rest.first() == Some(&APPENDS)).then(|| &bytes[..bytes.len() - rest.len()])
}
