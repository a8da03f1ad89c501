//! Typed buffers for cudarc programs.
//!
//! ```text
//! Buffer ─▶ Memory ─▶ HomeStream ─▶ Shared: the core allocator, streams, captures, history
//!             └─▶ Tracker, made only once a second stream or a graph is involved ◀─ Graph
//! ```

mod allocator;
mod buffer;
mod error;
mod graph;
mod known_streams;
mod memory;
mod peer_contexts;
mod stream;

pub use allocator::CudaAllocator;
pub use buffer::{Buffer, KernelArg, View, ViewMut};
pub use error::{Error, Result};
pub use graph::{Graph, GraphPool};
pub use stream::CachedStream;
