//! An owned, typed buffer, borrowed ranges of it, and their use as kernel arguments.

use std::borrow::Borrow;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};

use super::known_streams::refuse_capture;
use super::memory::{Access, Memory};
use super::{Error, Result};

/// Elements in device memory, which return to the cache when dropped.
///
/// It works wherever cudarc takes a [`DevicePtr`] or [`DevicePtrMut`], and as a kernel argument
/// through [`Self::on`] and [`Self::on_mut`]. Any stream may use it: a read waits for the last
/// write, a write waits for all earlier uses, and the memory is not reused until they have finished.
///
/// cudarc only lends the stream to those traits. So if the allocator has never been given that
/// stream, by [`CudaAllocator::stream`](crate::CudaAllocator::stream) or as a kernel argument's, the
/// host waits for the use to finish. The traits cannot fail either: a use that is refused gets the
/// null address, and cudarc reports the error from its next call.
///
/// ```no_run
/// # use vramsim_gpu::cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
/// # fn run(stream: vramsim_gpu::CachedStream, add: CudaFunction) -> vramsim_gpu::Result<()> {
/// let input = stream.clone_htod(&[1u32, 2, 3])?;
/// let mut sums = stream.alloc_zeros::<u32>(3)?;
/// let mut launch = stream.cuda().launch_builder(&add);
/// launch.arg(sums.on_mut(&stream)?).arg(input.on(&stream)?).arg(&3u32);
/// unsafe { launch.launch(LaunchConfig::for_num_elems(3)) }?;
/// # Ok(()) }
/// ```
///
/// A buffer that a kernel may write stays borrowed until the launch:
///
/// ```compile_fail,E0502
/// # use vramsim_gpu::cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
/// # fn run(stream: vramsim_gpu::CachedStream, add: CudaFunction) -> vramsim_gpu::Result<()> {
/// # let mut sums = stream.alloc_zeros::<u32>(3)?;
/// let mut launch = stream.cuda().launch_builder(&add);
/// launch.arg(sums.on_mut(&stream)?);
/// sums.to_vec()?;
/// unsafe { launch.launch(LaunchConfig::for_num_elems(3)) }?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "dropping a buffer frees it"]
pub struct Buffer<T> {
    memory: Memory,
    address: u64,
    len: usize,
    elements: PhantomData<T>,
}

/// A range of a [`Buffer`], to read. A use of it counts as one of the whole buffer.
#[derive(Debug)]
pub struct View<'a, T> {
    memory: &'a Memory,
    address: u64,
    len: usize,
    elements: PhantomData<&'a [T]>,
}

/// A range of a [`Buffer`], to read and write. A use of it counts as one of the whole buffer.
#[derive(Debug)]
pub struct ViewMut<'a, T> {
    memory: &'a Memory,
    address: u64,
    len: usize,
    elements: PhantomData<&'a [T]>,
}

impl<T> Buffer<T> {
    #[inline]
    pub(super) fn new(memory: Memory, len: usize) -> Self {
        Self { address: memory.address, memory, len, elements: PhantomData }
    }

    /// The size of the elements.
    pub fn num_bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// Where the buffer starts, or 0 if it has no bytes. This orders and records nothing.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl<T> View<'_, T> {
    /// A range of this range.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len)?;
        let address = self.address + (range.start * size_of::<T>()) as u64;
        Ok(Self { address, len: range.len(), ..*self })
    }
}

/// Implements reading, which is the same for a buffer and for both kinds of view.
macro_rules! readable {
    ($($type:ty),*) => {$(
        impl<T> $type {
            /// The number of elements.
            pub fn len(&self) -> usize {
                self.len
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.len == 0
            }

            /// The elements as an argument that a kernel on `stream` only reads.
            ///
            /// `stream` is a [`CachedStream`](crate::CachedStream) or one of cudarc's. The launch
            /// must be on that stream, which cudarc gives no way to check.
            pub fn on(&self, stream: &impl Borrow<Arc<CudaStream>>) -> Result<KernelArg<'_>> {
                self.memory.prepare(stream.borrow(), Access::Read).map(|()| KernelArg(&self.address))
            }

            /// Copies the elements to the host on the buffer's own stream, and waits for them.
            pub fn to_vec(&self) -> Result<Vec<T>>
            where
                T: DeviceRepr,
            {
                copy_to_host(&self.memory, self)
            }
        }

        impl<T> DeviceSlice<T> for $type {
            fn len(&self) -> usize {
                self.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                &self.memory.home.stream.cuda
            }
        }

        impl<T> DevicePtr<T> for $type {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                self.memory.lend(self.address, stream, Access::Read)
            }
        }
    )*};
}
readable!(Buffer<T>, View<'_, T>, ViewMut<'_, T>);

/// Implements writing and slicing for the types that have the buffer to themselves.
macro_rules! writable {
    ($($type:ty),*) => {$(
        impl<T> $type {
            /// The elements as an argument that a kernel on `stream` may also write. See [`Self::on`].
            pub fn on_mut(&mut self, stream: &impl Borrow<Arc<CudaStream>>) -> Result<KernelArg<'_>> {
                self.memory.prepare(stream.borrow(), Access::Write).map(|()| KernelArg(&self.address))
            }

            /// A range of the elements, to read.
            pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
                let Self { ref memory, address, len, .. } = *self;
                View { memory, address, len, elements: PhantomData }.slice(range)
            }

            /// A range of the elements, to read and write.
            pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
                let View { memory, address, len, elements } = self.slice(range)?;
                Ok(ViewMut { memory, address, len, elements })
            }
        }

        impl<T> DevicePtrMut<T> for $type {
            fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                self.memory.lend(self.address, stream, Access::Write)
            }
        }
    )*};
}
writable!(Buffer<T>, ViewMut<'_, T>);

/// A pointer argument whose use has been ordered and recorded. Pass it to [`PushKernelArg::arg`].
#[derive(Debug)]
#[must_use = "pass it to a launch"]
pub struct KernelArg<'a>(&'a u64);

// SAFETY: it pushes a device address that stays borrowed for as long as the launch's arguments.
unsafe impl<'a, 'b: 'a> PushKernelArg<KernelArg<'b>> for LaunchArgs<'a> {
    #[inline]
    fn arg(&mut self, arg: KernelArg<'b>) -> &mut Self {
        self.arg(arg.0)
    }
}

fn copy_to_host<T: DeviceRepr>(memory: &Memory, elements: &impl DevicePtr<T>) -> Result<Vec<T>> {
    if elements.is_empty() {
        return Ok(Vec::new());
    }
    let stream = elements.stream();
    refuse_capture(stream)?;
    // The copy does this too, but cannot say why it failed.
    memory.prepare(stream, Access::Read)?;
    let copied = stream.clone_dtoh(elements)?;
    stream.synchronize()?;
    Ok(copied)
}

fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => Some(start),
        Bound::Excluded(&before) => before.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.checked_add(1),
        Bound::Excluded(&end) => Some(end),
        Bound::Unbounded => Some(len),
    };
    match start.zip(end) {
        Some((start, end)) if start <= end && end <= len => Ok(start..end),
        _ => Err(Error::OutOfRange {
            start: start.unwrap_or(usize::MAX),
            end: end.unwrap_or(usize::MAX),
            len,
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_accepted_exactly_where_a_slice_accepts_them() {
        let elements = [0, 1, 2];
        let bounds = [0, 1, 2, 3, 4, usize::MAX]
            .into_iter()
            .flat_map(|at| [Bound::Included(at), Bound::Excluded(at)])
            .chain([Bound::Unbounded]);
        for range in bounds.clone().flat_map(|start| bounds.clone().map(move |end| (start, end))) {
            let ours = within(range, elements.len()).ok().map(|range| &elements[range]);
            assert_eq!(ours, elements.get(range), "{range:?}");
        }
    }
}
