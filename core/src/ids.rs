//! Names for devices, streams and pools.

use std::fmt;

/// A device, by its index from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId(pub u32);

impl DeviceId {
    /// The given stream of this device.
    pub const fn stream(self, stream: Stream) -> DeviceStream {
        DeviceStream { device: self, stream }
    }

    /// This device's default stream.
    pub const fn default_stream(self) -> DeviceStream {
        self.stream(Stream::DEFAULT)
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A stream's raw handle. Streams belong to the caller, who keeps them alive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Stream(pub u64);

impl Stream {
    /// The default stream of whichever device is current.
    pub const DEFAULT: Self = Self(0);
    /// CUDA's per-thread default stream, which is another stream on each thread and device.
    pub const PER_THREAD: Self = Self(2);

    /// The handle for [`Self::PER_THREAD`] on one thread, whose number must never be used again.
    /// A real handle is a pointer, so none is as high.
    pub const fn of_thread(thread: u64) -> Self {
        Self(1 << 62 | thread)
    }

    /// Whether [`Self::of_thread`] made this handle.
    pub const fn is_of_a_thread(self) -> bool {
        self.0 >> 62 == 1
    }
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => f.write_str("0"),
            handle => write!(f, "{handle:#x}"),
        }
    }
}

/// A stream with its device, since every device has a stream 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceStream {
    /// The device that runs the stream's work.
    pub device: DeviceId,
    /// The stream's handle on that device.
    pub stream: Stream,
}

/// A pool's name, as PyTorch forms it: `(k, 0)` for a graph's own pool, `(0, k)` for a user's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PoolId(pub u64, pub u64);

impl PoolId {
    /// The pool that serves every request that no scope claims.
    pub const DEFAULT: Self = Self(0, 0);

    /// Whether this is any pool but the default one.
    pub fn is_private(self) -> bool {
        self != Self::DEFAULT
    }
}

impl fmt::Display for PoolId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({}, {})", self.0, self.1)
    }
}

/// The caller's label for a request, such as the index of its stack.
///
/// The allocator copies it to events, blocks and segments, and never interprets it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u32);

impl Tag {
    /// No label.
    pub const NONE: Self = Self(0);
}
