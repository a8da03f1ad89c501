//! The memo, through which a pickle refers back to what it has written.

use crate::tree::Value;
use crate::{Result, limits};

const KIND_BITS: u32 = 3;
const VACANT: u32 = u32::MAX;

/// Python memoizes every dict, list and string, so an entry is packed into 32 bits: an index, and
/// the kind of value that it is an index of.
#[derive(Default)]
pub(super) struct Memo {
    entries: Vec<u32>,
    /// How many entries are not vacant.
    filled: usize,
    /// Values that do not pack. Picklers memoize next to none.
    unpacked: Vec<Value>,
}

impl Memo {
    /// The index that `MEMOIZE` fills.
    #[inline]
    pub fn next_index(&self) -> usize {
        self.filled
    }

    #[inline]
    pub fn unpacked_count(&self) -> usize {
        self.unpacked.len()
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<Value> {
        let entry = *self.entries.get(index)?;
        let payload = u64::from(entry >> KIND_BITS);
        Some(match entry & ((1 << KIND_BITS) - 1) {
            0 => Value::Text(payload),
            1 => Value::Frame(payload),
            2 => Value::Stack(payload),
            3 => Value::Event(payload),
            4 => Value::List(payload),
            5 => Value::Dict(payload),
            6 => Value::Draft(payload),
            _ => return self.unpacked.get(payload as usize).copied(),
        })
    }

    /// Stores `value`, and tells whether that replaced another.
    #[inline]
    pub fn put(&mut self, index: usize, value: Value) -> Result<bool> {
        let entry = self.pack(value);
        if index >= self.entries.len() {
            limits::MEMO_ENTRIES.check(index.saturating_add(1))?;
            self.entries.resize(index, VACANT);
            self.entries.push(entry);
        } else if std::mem::replace(&mut self.entries[index], entry) != VACANT {
            return Ok(true);
        }
        self.filled += 1;
        Ok(false)
    }

    /// Replaces `draft` with its sealed value, unless the pickle has reused the entry.
    #[inline]
    pub fn settle(&mut self, index: usize, draft: Value, sealed: Value) {
        if self.entries[index] == self.pack(draft) {
            self.entries[index] = self.pack(sealed);
        }
    }

    /// The limits keep every table's indexes below 2^29.
    #[inline]
    fn pack(&mut self, value: Value) -> u32 {
        let (kind, payload) = match value {
            Value::Text(id) => (0, id),
            Value::Frame(id) => (1, id),
            Value::Stack(id) => (2, id),
            Value::Event(id) => (3, id),
            Value::List(id) => (4, id),
            Value::Dict(id) => (5, id),
            Value::Draft(id) => (6, id),
            _ => {
                self.unpacked.push(value);
                (7, self.unpacked.len() as u64 - 1)
            }
        };
        (payload as u32) << KIND_BITS | kind
    }
}
