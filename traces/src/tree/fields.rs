//! Typed access to values. An error gains the path to its field as it is passed up.

use std::sync::Arc;

use vramsim_core::{DeviceId, PoolId, Stream, Tag};

use super::{Key, Tables, Value};
use crate::error::excerpt;
use crate::model::StoredFrame;
use crate::{ReadError, limits};

/// A [`ReadError`] whose place, if it has one, is still relative.
#[derive(Debug)]
pub(super) struct FieldError(Box<ReadError>);

pub(super) type Checked<T> = Result<T, FieldError>;

impl FieldError {
    #[cold]
    pub fn new(problem: impl Into<String>) -> Self {
        ReadError::Invalid { place: String::new(), problem: problem.into() }.into()
    }

    /// Puts a key or an index in front of the path.
    #[cold]
    pub fn within(mut self, step: &str) -> Self {
        if let ReadError::Invalid { place, .. } = &mut *self.0 {
            let dot = if place.is_empty() || place.starts_with('[') { "" } else { "." };
            *place = format!("{step}{dot}{place}");
        }
        self
    }

    pub fn at(self, index: usize) -> Self {
        self.within(&format!("[{index}]"))
    }
}

impl From<ReadError> for FieldError {
    fn from(error: ReadError) -> Self {
        Self(Box::new(error))
    }
}

impl From<FieldError> for ReadError {
    fn from(error: FieldError) -> Self {
        *error.0
    }
}

const HOT_KEYS: usize = Key::DeviceTraces as usize + 1;

/// A dict's values by key. As in Python the last duplicate wins; `None` counts as absent.
pub(super) struct Fields<'a> {
    /// The values of the keys that every dict is asked for.
    hot: [Value; HOT_KEYS],
    items: &'a [Value],
    tables: &'a Tables,
}

impl<'a> Fields<'a> {
    #[inline]
    pub fn new(tables: &'a Tables, items: &'a [Value]) -> Self {
        let mut hot = [Value::None; HOT_KEYS];
        for pair in items.chunks_exact(2) {
            if let Value::Text(key) = pair[0]
                && let Some(slot) = hot.get_mut(key as usize)
            {
                *slot = pair[1];
            }
        }
        Self { hot, items, tables }
    }

    pub fn pairs(&self) -> impl DoubleEndedIterator<Item = (Value, Value)> + use<'a> {
        self.items.chunks_exact(2).map(|pair| (pair[0], pair[1]))
    }

    #[inline]
    pub fn get(&self, key: Key) -> Option<Value> {
        let value = match self.hot.get(key as usize) {
            Some(&value) => value,
            None => self.pairs().rfind(|pair| pair.0 == key.value())?.1,
        };
        (!matches!(value, Value::None)).then_some(value)
    }

    #[inline]
    pub fn optional<T>(&self, key: Key, read: impl Read<'a, T>) -> Checked<Option<T>> {
        let value = self.get(key).map(|value| read(self.tables, value));
        value.transpose().map_err(|error| error.within(key.text()))
    }

    #[inline]
    pub fn required<T>(&self, key: Key, read: impl Read<'a, T>) -> Checked<T> {
        self.optional(key, read)?.ok_or_else(|| FieldError::new("is missing").within(key.text()))
    }

    #[inline]
    pub fn or_default<T: Default>(&self, key: Key, read: impl Read<'a, T>) -> Checked<T> {
        Ok(self.optional(key, read)?.unwrap_or_default())
    }

    /// The dict as a stack frame.
    pub fn frame(&self) -> Checked<StoredFrame> {
        let filename = self.required(Key::Filename, Tables::text_id)?;
        let name = self.required(Key::Name, Tables::text_id)?;
        let line = self.or_default(Key::Line, Tables::wrapping)?;
        // An unknown line is -1, which PyTorch writes as an unsigned number.
        Ok(StoredFrame { filename, name, line: if line >= 1 << 63 { 0 } else { line } })
    }
}

/// Reads a value as a `T`, as most methods of [`Tables`] do.
pub(super) trait Read<'a, T>: FnOnce(&'a Tables, Value) -> Checked<T> {}

impl<'a, T, F: FnOnce(&'a Tables, Value) -> Checked<T>> Read<'a, T> for F {}

impl Tables {
    #[cold]
    pub fn mismatch(&self, value: Value, wanted: &str) -> FieldError {
        FieldError::new(format!("is {}, but should be {wanted}", self.describe(value)))
    }

    pub fn describe(&self, value: Value) -> String {
        match value {
            Value::None => "None".into(),
            Value::False => "False".into(),
            Value::True => "True".into(),
            Value::Unsigned(number) => format!("the number {number}"),
            Value::Negative(number) => format!("the number {}", number as i64),
            Value::Float(bits) => format!("the number {:?}", f64::from_bits(bits)),
            Value::Huge => "a number of more than 64 bits".into(),
            Value::Bytes => "a bytes object".into(),
            Value::Text(id) => {
                format!("the text \"{}\"", excerpt(self.stacks.texts.get(id as u32)))
            }
            Value::Frame(_) => "a stack frame".into(),
            Value::EMPTY_LIST => "an empty list".into(),
            Value::Stack(_) => "a list of stack frames".into(),
            Value::Event(_) | Value::EventRun(_) => "a history entry".into(),
            Value::List(_) | Value::Draft(_) => "a list".into(),
            Value::Dict(_) => "a dict".into(),
        }
    }

    #[inline]
    pub fn unsigned(&self, value: Value) -> Checked<u64> {
        match value {
            Value::Unsigned(number) => Ok(number),
            // Some JSON tools write every number with a decimal point.
            Value::Float(bits) if is_exact_integer(f64::from_bits(bits)) => {
                Ok(f64::from_bits(bits) as u64)
            }
            _ => Err(self.mismatch(value, "a whole number from 0 to 2^64 - 1")),
        }
    }

    /// An unsigned number that C++ may have written as a signed one.
    #[inline]
    pub fn wrapping(&self, value: Value) -> Checked<u64> {
        match value {
            Value::Negative(bits) => Ok(bits),
            Value::Float(bits) if is_exact_integer(-f64::from_bits(bits)) => {
                Ok(f64::from_bits(bits) as i64 as u64)
            }
            _ => self.unsigned(value),
        }
    }

    /// The size of some memory that starts at `address`.
    #[inline]
    pub fn size(&self, value: Value, address: u64) -> Checked<u64> {
        match self.unsigned(value)? {
            size if size > limits::MAX_SIZE_BYTES => {
                Err(self.mismatch(value, "a size within the limit of 256 TiB"))
            }
            size if address.checked_add(size).is_none() => {
                Err(self.mismatch(value, "a size that ends within a 64-bit address space"))
            }
            size => Ok(size),
        }
    }

    pub fn number(&self, value: Value) -> Checked<f64> {
        match value {
            Value::Float(bits) if f64::from_bits(bits).is_finite() => Ok(f64::from_bits(bits)),
            Value::Unsigned(number) => Ok(number as f64),
            Value::Negative(bits) => Ok(bits as i64 as f64),
            _ => Err(self.mismatch(value, "a finite number")),
        }
    }

    /// A time before the epoch comes from a clock that was not set, and counts as none.
    #[inline]
    pub fn time_us(&self, value: Value) -> Checked<u64> {
        match value {
            Value::Unsigned(time_us) => Ok(time_us),
            _ => Ok(self.number(value)? as u64),
        }
    }

    pub fn flag(&self, value: Value) -> Checked<bool> {
        match value {
            Value::True | Value::Unsigned(1) => Ok(true),
            Value::False | Value::Unsigned(0) => Ok(false),
            _ => Err(self.mismatch(value, "True or False")),
        }
    }

    #[inline]
    pub fn text_id(&self, value: Value) -> Checked<u32> {
        match value {
            Value::Text(id) => Ok(id as u32),
            _ => Err(self.mismatch(value, "text")),
        }
    }

    pub fn text(&self, value: Value) -> Checked<&str> {
        Ok(self.stacks.texts.get(self.text_id(value)?))
    }

    pub fn shared_text(&self, value: Value) -> Checked<Arc<str>> {
        Ok(self.stacks.texts.share(self.text_id(value)?))
    }

    #[inline]
    pub fn stream(&self, value: Value) -> Checked<Stream> {
        self.wrapping(value).map(Stream)
    }

    pub fn device(&self, value: Value) -> Checked<DeviceId> {
        match self.unsigned(value)? {
            index if index < limits::DEVICES.max => Ok(DeviceId(index as u32)),
            _ => Err(self.mismatch(value, "a device index below the limit of 1024")),
        }
    }

    pub fn pool(&self, value: Value) -> Checked<PoolId> {
        if let Value::List(id) = value
            && let &[first, second] = self.containers.get(id as u32)
        {
            let part = |index, value| self.wrapping(value).map_err(|error| error.at(index));
            return Ok(PoolId(part(0, first)?, part(1, second)?));
        }
        Err(self.mismatch(value, "a pair of numbers"))
    }

    #[inline]
    pub fn stack(&self, value: Value) -> Checked<Tag> {
        match value {
            Value::Stack(tag) => Ok(Tag(tag as u32)),
            _ => Err(self.why_not_a_stack(value)),
        }
    }

    #[cold]
    fn why_not_a_stack(&self, value: Value) -> FieldError {
        let frames = self.list(value, |item| match item {
            Value::Frame(_) => Ok(()),
            _ => self.fields(item)?.frame().map(drop),
        });
        frames.err().unwrap_or_else(|| self.mismatch(value, "a list of stack frames"))
    }

    pub fn fields(&self, value: Value) -> Checked<Fields<'_>> {
        match value {
            Value::Dict(id) => Ok(Fields::new(self, self.visit(id)?)),
            _ => Err(self.mismatch(value, "a dict")),
        }
    }

    pub fn items(&self, value: Value) -> Checked<&[Value]> {
        match value {
            Value::EMPTY_LIST => Ok(&[]),
            Value::List(id) => self.visit(id),
            _ => Err(self.mismatch(value, "a list")),
        }
    }

    pub fn list<T>(
        &self,
        value: Value,
        mut read: impl FnMut(Value) -> Checked<T>,
    ) -> Checked<Vec<T>> {
        let items = self.items(value)?.iter().enumerate();
        items.map(|(index, &item)| read(item).map_err(|error| error.at(index))).collect()
    }

    /// A container's items. Visits are counted, as a few references can stand for billions.
    fn visit(&self, id: u64) -> Checked<&[Value]> {
        let items = self.containers.get(id as u32);
        self.visits.set(self.visits.get().saturating_add(items.len()));
        limits::repeated_values(self.containers.total_items).check(self.visits.get())?;
        Ok(items)
    }
}

fn is_exact_integer(number: f64) -> bool {
    number.fract() == 0.0 && (0.0..=(1u64 << 53) as f64).contains(&number)
}
