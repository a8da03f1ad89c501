//! The allocator that cudarc programs start from.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::{CudaContext, CudaStream};
use vramsim_core::{Allocator, DeviceId, Settings, Stats};
use vramsim_traces::Snapshot;

use super::memory::{HomeStream, Shared};
use super::{CachedStream, GraphPool, Result};
use crate::CudaDevice;
use crate::call::refuse_after_fork;
use crate::handles::lock;

/// A thread-safe caching allocator for all GPUs, which are named by cudarc's ordinals.
///
/// Clones share one allocator, and so does every stream, buffer, pool and graph made from it. Its
/// memory returns to the driver when the last of them is dropped, so any drop order works.
#[derive(Clone, Debug)]
pub struct CudaAllocator {
    shared: Arc<Shared>,
}

impl CudaAllocator {
    /// Loads the driver and builds an allocator with the default settings.
    ///
    /// Call it before anything of cudarc's: with no driver it gives an error, where cudarc panics.
    pub fn new() -> Result<Self> {
        Self::with_settings("")
    }

    /// The same with settings in PyTorch's grammar, such as `expandable_segments:True`.
    pub fn with_settings(conf: &str) -> Result<Self> {
        let settings = Settings::parse(conf).map_err(vramsim_core::Error::from)?;
        let (core, conf) = (Allocator::new(CudaDevice::new()?, settings)?, conf.to_owned());
        let (streams, peers, captures, is_recording, recorder) = Default::default();
        let shared = Shared { core, streams, peers, captures, conf, is_recording, recorder };
        Ok(Self { shared: Arc::new(shared) })
    }

    /// Allocates for one of cudarc's streams: the default stream, or one of a primary context.
    ///
    /// The allocator keeps the stream alive until nobody else holds it and its work has finished.
    pub fn stream(&self, stream: &Arc<CudaStream>) -> Result<CachedStream> {
        let known = self.shared.known_stream(stream)?;
        Ok(CachedStream {
            home: Arc::new(HomeStream { stream: known, shared: Arc::clone(&self.shared) }),
        })
    }

    /// Creates a stream on a GPU, and allocates for it.
    pub fn new_stream(&self, ordinal: usize) -> Result<CachedStream> {
        // This names a missing GPU, and refuses the child of a fork.
        self.stats(ordinal)?;
        // cudarc waits for the whole device when a `CudaContext` makes its first stream.
        let known = self.shared.streams.context_of(device(ordinal));
        self.stream(&known.map_or_else(|| CudaContext::new(ordinal), Ok)?.new_stream()?)
    }

    /// Lets the streams of a non-primary context copy from buffers, and keeps that context alive.
    /// A primary context needs no such call.
    pub fn add_context(&self, context: &Arc<CudaContext>) -> Result<()> {
        refuse_after_fork()?;
        self.shared.peers.add(context);
        Ok(())
    }

    /// Creates a pool for [`CachedStream::capture`].
    pub fn graph_pool(&self) -> Result<GraphPool> {
        GraphPool::new(&self.shared)
    }

    /// Waits for pending frees and returns idle memory to the driver, on every GPU.
    pub fn empty_cache(&self) -> Result<()> {
        self.shared.core.empty_cache()?;
        self.shared.streams.drop_abandoned(self.shared.core.driver());
        Ok(())
    }

    /// Caps a GPU's reserved memory, or removes the cap. Memory that is already reserved stays.
    pub fn set_limit(&self, ordinal: usize, limit_bytes: Option<u64>) -> Result<()> {
        Ok(self.shared.core.set_limit(device(ordinal), limit_bytes)?)
    }

    /// A GPU's statistics, as in PyTorch's `memory_stats`.
    pub fn stats(&self, ordinal: usize) -> Result<Stats> {
        Ok(self.shared.core.stats(device(ordinal))?)
    }

    /// Sets each of a GPU's peaks to the current value.
    pub fn reset_peak_stats(&self, ordinal: usize) -> Result<()> {
        Ok(self.shared.core.reset_peak_stats(device(ordinal))?)
    }

    /// Keeps each GPU's latest `max_events`, with the source line that allocated each buffer.
    /// Zero, the default, keeps none.
    pub fn record_history(&self, max_events: usize) -> Result<()> {
        refuse_after_fork()?;
        let mut recorder = lock(&self.shared.recorder);
        recorder.record(&self.shared.core, max_events)?;
        self.shared.is_recording.store(max_events > 0, Relaxed);
        Ok(())
    }

    /// The segments, and the history that has been [recorded](Self::record_history) so far.
    pub fn snapshot(&self) -> Result<Snapshot> {
        refuse_after_fork()?;
        Ok(lock(&self.shared.recorder).snapshot(&self.shared.core, &self.shared.conf)?)
    }

    /// Writes the [snapshot](Self::snapshot) for `vramsim replay` and PyTorch's viewer. The file is
    /// replaced whole or not at all.
    pub fn dump_snapshot(&self, path: impl AsRef<Path>) -> io::Result<()> {
        vramsim_traces::write_path(&self.snapshot().map_err(io::Error::other)?, path)
    }
}

fn device(ordinal: usize) -> DeviceId {
    DeviceId(u32::try_from(ordinal).unwrap_or(u32::MAX))
}
