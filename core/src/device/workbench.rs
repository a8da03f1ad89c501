//! What tests need from a device, beyond what the allocator does.

use super::{CaptureId, DeviceApi, DeviceResult};
use crate::Stream;

/// How a kernel touches memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AccessKind {
    /// It only reads.
    Read,
    /// It writes, and leaves what was there.
    Write,
    /// It sets every 32-bit word to this one. The range must be whole, aligned words.
    Fill(u32),
    /// It compares every word with this one: see [`Workbench::take_mismatch`].
    Verify(u32),
}

/// A range that a kernel touches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// Where the range starts.
    pub address: u64,
    /// The range's length.
    pub size_bytes: u64,
    /// How it is touched.
    pub kind: AccessKind,
}

/// A captured graph, ready to launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GraphHandle(pub u64);

/// Streams, kernels and graphs: the program's side of a device, so that one test runs on any.
pub trait Workbench: DeviceApi {
    /// Creates a stream on the current device that does not synchronise with the default stream.
    fn create_stream(&self) -> DeviceResult<Stream>;

    /// Destroys a stream. Its queued work still finishes.
    fn destroy_stream(&self, stream: Stream) -> DeviceResult;

    /// Queues a kernel that touches the given ranges.
    fn launch(&self, stream: Stream, accesses: &[Access]) -> DeviceResult;

    /// Whether a kernel that has finished since the last call found a word that it did not expect.
    fn take_mismatch(&self) -> DeviceResult<bool>;

    /// Queues work that runs until [`Self::release_stream`], or until the host waits for it.
    fn hold_stream(&self, stream: Stream) -> DeviceResult;

    /// Ends every hold on the stream. The work behind them finishes later, as usual.
    fn release_stream(&self, stream: Stream) -> DeviceResult;

    /// Starts to capture the stream's work into a graph instead of running it.
    fn begin_capture(&self, stream: Stream) -> DeviceResult<CaptureId>;

    /// Ends the capture that began on this stream, even when it fails.
    fn end_capture(&self, stream: Stream) -> DeviceResult<GraphHandle>;

    /// Queues a graph's work on a stream.
    fn launch_graph(&self, graph: GraphHandle, stream: Stream) -> DeviceResult;

    /// Destroys a graph. Launches already queued still finish.
    fn destroy_graph(&self, graph: GraphHandle) -> DeviceResult;

    /// Called first in the child of a real fork, for a simulated driver that cannot notice one.
    fn note_fork(&self);
}
