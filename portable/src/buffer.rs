//! Typed device memory, and the ranges of it that work uses.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use vramsim_core::{Block, DeviceStream};

use crate::device::Caller;
use crate::{Device, Error, Result, Stream};

/// Elements in device memory, which return to the cache when dropped.
///
/// As with a PyTorch tensor, nothing orders its uses. Work on another stream than the one that
/// allocated it needs a wait first, and [`Self::record_stream`] or another wait before the drop.
#[must_use = "dropping a buffer frees it"]
pub struct Buffer<T, D: Device> {
    // Declared, and so freed, before the device that keeps its streams alive.
    block: Block<D::Driver>,
    device: D,
    whole: Use,
    recorded: Mutex<Vec<DeviceStream>>,
    elements: PhantomData<T>,
}

/// A range of a buffer that a kernel reads or writes. Like a pointer, it keeps nothing alive.
#[derive(Clone, Copy, Debug)]
pub struct Use {
    /// Tells the buffer from every other, where its address does not.
    pub(crate) serial: u64,
    pub(crate) allocated_at: Caller,
    pub(crate) is_write: bool,
    base: u64,
    first: usize,
    len: usize,
    element_bytes: usize,
}

impl<T, D: Device> Buffer<T, D> {
    /// The elements are not yet written.
    pub(crate) fn new(stream: &Stream<D>, len: usize, allocated_at: Caller) -> Result<Self> {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
        let (device, element_bytes) = (stream.device.clone(), size_of::<T>());
        // A size that overflows is then refused as larger than any device.
        let size_bytes = (len as u64).saturating_mul(element_bytes as u64);
        let block = device.allocator().0.allocate(size_bytes, stream.id)?;
        let (serial, base) = (NEXT_SERIAL.fetch_add(1, Relaxed), block.address());
        let whole =
            Use { serial, allocated_at, is_write: false, base, first: 0, len, element_bytes };
        Ok(Self { block, device, whole, recorded: Mutex::default(), elements: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.whole.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// All the elements, for a kernel that only reads them.
    pub fn read(&self) -> Use {
        self.whole
    }

    /// All the elements, for a kernel that may write them.
    pub fn write(&mut self) -> Use {
        Use { is_write: true, ..self.whole }
    }

    /// Keeps the memory from reuse until the work that `user` has queued by the drop has finished.
    pub fn record_stream(&self, user: &Stream<D>) -> Result {
        self.block.record_stream(user.id)?;
        let mut recorded = self.recorded.lock().unwrap_or_else(PoisonError::into_inner);
        if !recorded.contains(&user.id) {
            recorded.push(user.id);
        }
        Ok(())
    }
}

impl<T, D: Device> Drop for Buffer<T, D> {
    fn drop(&mut self) {
        let recorded = self.recorded.get_mut().unwrap_or_else(PoisonError::into_inner);
        self.device.before_free(self.whole, self.block.stream(), recorded);
    }
}

impl<T, D: Device> std::fmt::Debug for Buffer<T, D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Buffer").field(&self.whole).finish()
    }
}

impl Use {
    /// Where the range starts, to pass to the kernel.
    pub fn address(&self) -> u64 {
        self.base + self.bytes().start as u64
    }

    /// Only these of its elements.
    pub fn slice(self, range: Range<usize>) -> Result<Self> {
        if range.start > range.end || range.end > self.len {
            return Err(Error::OutOfRange { range, len: self.len });
        }
        Ok(Self { first: self.first + range.start, len: range.len(), ..self })
    }

    /// The range, counted from the start of the buffer.
    pub(crate) fn bytes(&self) -> Range<usize> {
        self.first * self.element_bytes..(self.first + self.len) * self.element_bytes
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        self.address()..self.base + self.bytes().end as u64
    }
}
