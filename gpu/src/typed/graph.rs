//! CUDA graphs that keep their memory.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaGraph, CudaStream};
use vramsim_core::device::{CaptureId, DeviceError};
use vramsim_core::{Pool, PoolOptions, PoolScope, Stream};

use super::known_streams::{capture_of, refuse_capture};
use super::memory::{GraphBuffer, HomeStream, Shared};
use super::{CachedStream, Error, Result};
use crate::CudaDevice;

/// Memory for the buffers that are allocated while graphs are captured.
///
/// Graphs that share a pool share their scratch memory. The pool's memory returns to the driver
/// once its handles and graphs are all dropped.
#[derive(Clone, Debug)]
pub struct GraphPool {
    // Dropped first, so that the core allocator never outlives the streams that it has adopted.
    pool: Pool<CudaDevice>,
    shared: Arc<Shared>,
}

impl GraphPool {
    pub(super) fn new(shared: &Arc<Shared>) -> Result<Self> {
        let pool = shared.core.create_pool(PoolOptions::default())?;
        Ok(Self { pool, shared: Arc::clone(shared) })
    }
}

/// Captured work. It keeps its pool and the memory of every buffer that it uses.
pub struct Graph {
    graph: CudaGraph,
    buffers: Vec<GraphBuffer>,
    pool: GraphPool,
    home: Arc<HomeStream>,
}

impl Graph {
    /// Queues the work on the stream that it was captured on, as one use of each of its buffers.
    ///
    /// # Safety
    ///
    /// - Host memory and cudarc's own slices that the work names must stay alive until it has run.
    /// - No other use of the graph's buffers may be under way: not on another thread, and not as an
    ///   argument that is yet to be launched.
    /// - Graphs that share a pool must not run at the same time. A launch may overwrite the buffers
    ///   that were allocated in later captures into that pool.
    pub unsafe fn launch(&self) -> Result<()> {
        refuse_capture(&self.home.stream.cuda)?;
        let outputs = self.buffers.iter().filter(|kept| kept.is_output);
        let first_written: Vec<_> =
            outputs.filter(|kept| kept.tracker.set_awaits_launch(false)).collect();
        let launched = self.order_and_launch();
        if launched.is_err() {
            first_written.iter().for_each(|kept| _ = kept.tracker.set_awaits_launch(true));
        }
        launched
    }

    fn order_and_launch(&self) -> Result<()> {
        for kept in &self.buffers {
            kept.tracker.prepare(&self.home.stream, kept.access)?;
        }
        Ok(self.graph.launch()?)
    }

    /// The pool that the graph was captured into, for another capture to share.
    pub fn pool(&self) -> &GraphPool {
        &self.pool
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("pool", &self.pool.pool.id()).finish_non_exhaustive()
    }
}

impl CachedStream {
    /// Captures the work that `record` queues on this stream, instead of running it.
    ///
    /// Buffers that are allocated meanwhile come from `pool`. Those that `record` returns are the
    /// graph's outputs, which can be used once it has been launched. Another stream takes part by
    /// [joining](CudaStream::join) this one, and must be joined back before `record` returns.
    ///
    /// If `record` fails or panics, the capture is ended and the stream stays usable.
    pub fn capture<R>(
        &self,
        pool: &GraphPool,
        record: impl FnOnce() -> Result<R>,
    ) -> Result<(Graph, R)> {
        if !Arc::ptr_eq(&pool.shared, &self.home.shared) {
            return Err(vramsim_core::Error::UnknownPool(pool.pool.id()).into());
        }
        let mut capture = OpenCapture::begin(&self.home)?;
        capture.route_to(pool)?;
        let outputs = record()?;
        let (graph, buffers) = capture.end()?;
        Ok((Graph { graph, buffers, pool: pool.clone(), home: Arc::clone(&self.home) }, outputs))
    }
}

/// Ends its capture when dropped.
struct OpenCapture<'a> {
    home: &'a HomeStream,
    has_ended: bool,
    /// Dropped after the capture has ended, as the pool requires.
    routing: Option<(CaptureId, PoolScope<CudaDevice>)>,
}

impl<'a> OpenCapture<'a> {
    fn begin(home: &'a HomeStream) -> Result<Self> {
        if home.stream.id.stream == Stream::DEFAULT {
            return Err(Error::DefaultStreamCapture);
        }
        refuse_capture(&home.stream.cuda)?;
        home.stream.cuda.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        Ok(Self { home, has_ended: false, routing: None })
    }

    fn route_to(&mut self, pool: &GraphPool) -> Result<()> {
        let id = capture_of(&self.home.stream.cuda)?.ok_or(vramsim_core::Error::NotCapturing)?;
        self.routing = Some((id, pool.pool.enter_capture(self.home.stream.id)?));
        self.home.shared.captures.open(id);
        Ok(())
    }

    fn end(&mut self) -> Result<(CudaGraph, Vec<GraphBuffer>)> {
        self.has_ended = true;
        let captures = &self.home.shared.captures;
        let buffers = self.routing.as_ref().map(|&(id, _)| captures.close(id));
        Ok((end_capture(&self.home.stream.cuda)?, buffers.unwrap_or_default()))
    }
}

impl Drop for OpenCapture<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            // The caller hears of the failure that cut the capture short.
            let _ = self.end();
        }
    }
}

fn end_capture(stream: &Arc<CudaStream>) -> Result<CudaGraph> {
    // With an error still to report, cudarc would return it and leave the capture open.
    let unreported = stream.context().check_err();
    // This lets a graph in which cudarc itself allocated be launched again.
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags);
    Ok(unreported.and(graph)?.ok_or(DeviceError::CaptureInvalidated)?)
}
