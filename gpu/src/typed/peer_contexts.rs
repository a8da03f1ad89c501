//! The contexts whose streams read buffers without being named.
//!
//! Between contexts, cudarc's `memcpy_dtod` declares its read on the source's own stream, and then
//! copies on another. All that the source can learn is the context that is current. So that one is
//! kept alive, and waited for before the source is written or freed.

use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaContext, result, sys};

use super::{Error, Result};
use crate::call::{call, call_relaxed, fetch};
use crate::handles::lock;

#[derive(Debug, Default)]
pub(super) struct PeerContexts(Mutex<Vec<Arc<CudaContext>>>);

impl PeerContexts {
    pub fn add(&self, context: &Arc<CudaContext>) {
        let mut contexts = lock(&self.0);
        if !contexts.contains(context) {
            contexts.push(Arc::clone(context));
        }
    }

    /// The thread's current context, unless that is `own` or there is none.
    pub fn current_besides(&self, own: &CudaContext) -> Result<Option<Arc<CudaContext>>> {
        // SAFETY: the call writes one handle.
        let current = unsafe { fetch(|context| sys::cuCtxGetCurrent(context)) }?;
        if current.is_null() || current == own.cu_ctx() {
            return Ok(None);
        }
        if let Some(known) = lock(&self.0).iter().find(|known| known.cu_ctx() == current) {
            return Ok(Some(Arc::clone(known)));
        }
        // SAFETY: the call writes one integer.
        let device = unsafe { fetch(|device| sys::cuCtxGetDevice(device)) }?;
        let ordinal =
            (0..CudaContext::device_count()?).find(|&it| result::device::get(it) == Ok(device));
        // Only a primary context can be kept alive by its handle.
        let primary = CudaContext::new(ordinal.ok_or(Error::ForeignContext)? as usize)?;
        if primary.cu_ctx() != current {
            // SAFETY: the context was current a moment ago, and the caller's stream keeps it alive.
            call(|| unsafe { sys::cuCtxSetCurrent(current) })?;
            return Err(Error::ForeignContext);
        }
        self.add(&primary);
        Ok(Some(primary))
    }
}

/// Waits for all of a context's work, and leaves the thread's current one as it was.
pub(super) fn synchronize(context: &CudaContext) -> Result<()> {
    // SAFETY: the context is alive, and the last call writes the one that the first pushed.
    unsafe {
        call(|| sys::cuCtxPushCurrent_v2(context.cu_ctx()))?;
        let waited = call_relaxed(|| sys::cuCtxSynchronize());
        fetch(|context| sys::cuCtxPopCurrent_v2(context))?;
        Ok(waited?)
    }
}
