//! Calls to a pool's own [`SegmentSource`], which are made without the device's lock.
//!
//! A source may be Python, and so wait for the GIL, which a thread that is freeing a tensor holds.
//! A request that needs a source is therefore *suspended*: it notes the call here and returns with
//! an error. Once the lock is released the call is made, and the request resumes at the same step.

use std::sync::Arc;

use crate::device::{DeviceError, DeviceResult};
use crate::driver::Driver;
use crate::heap::Resource;
use crate::{Refusal, SegmentSource};

/// What a suspended request returns. No caller sees it.
const SUSPENDED: DeviceError = DeviceError::Unsupported;

#[derive(Clone, Debug)]
pub struct SourceSegment {
    pub source: Arc<dyn SegmentSource>,
    pub address: u64,
    pub size_bytes: u64,
}

impl SourceSegment {
    pub fn into_resource(self) -> Resource {
        let Self { source, address, size_bytes } = self;
        Resource::Segment { address, size_bytes, source: Some(source) }
    }
}

#[derive(Default)]
pub struct SourceCalls {
    /// The step at which the request last tried to grow.
    pub step: usize,
    pub has_resumed: bool,
    /// What refused the request and how much it needed, once it has no step left.
    pub refused: Option<(Refusal, u64)>,
    is_suspended: bool,
    wanted: Option<(Arc<dyn SegmentSource>, u64)>,
    answer: Option<DeviceResult<SourceSegment>>,
    /// No work uses these any more.
    pub to_free: Vec<SourceSegment>,
}

impl SourceCalls {
    /// The source's answer, or else the error that suspends the request.
    pub fn allocate(
        &mut self,
        source: &Arc<dyn SegmentSource>,
        size_bytes: u64,
    ) -> DeviceResult<u64> {
        // Another thread may have changed the settings or the pool meanwhile.
        let is_wanted =
            |it: &SourceSegment| Arc::ptr_eq(&it.source, source) && it.size_bytes == size_bytes;
        if let Some(answer) = self.answer.take_if(|it| it.as_ref().map_or(true, is_wanted)) {
            return answer.map(|segment| segment.address);
        }
        (self.wanted, self.is_suspended) = (Some((source.clone(), size_bytes)), true);
        Err(SUSPENDED)
    }

    /// The segment that the request asked for and then, having resumed, did not take.
    pub fn take_unused(&mut self) -> Option<Resource> {
        self.answer.take()?.ok().map(SourceSegment::into_resource)
    }

    /// Suspends the request if memory that it has released is not yet back with its source.
    pub fn free_first(&mut self) -> DeviceResult {
        self.is_suspended = !self.to_free.is_empty();
        if self.is_suspended { Err(SUSPENDED) } else { Ok(()) }
    }
}

impl Driver<'_> {
    /// Frees what is due, and returns what the sources would not take. No lock may be held.
    pub fn free_to_sources(&self) -> Vec<(SourceSegment, DeviceError)> {
        let due = std::mem::take(&mut self.source_calls.borrow_mut().to_free).into_iter();
        let free = |it: &SourceSegment| {
            self.device().and_then(|_| it.source.free(self.device_id(), it.address, it.size_bytes))
        };
        due.filter_map(|segment| free(&segment).err().map(|error| (segment, error))).collect()
    }

    /// Asks for the segment that is wanted, and says whether the request is to resume.
    pub fn allocate_from_source(&self) -> bool {
        let calls = &mut *self.source_calls.borrow_mut();
        calls.answer = calls.wanted.take().map(|(source, size_bytes)| {
            let address =
                self.device().and_then(|_| source.allocate(self.device_id(), size_bytes))?;
            Ok(SourceSegment { source, address, size_bytes })
        });
        calls.has_resumed = std::mem::take(&mut calls.is_suspended);
        calls.has_resumed
    }
}
