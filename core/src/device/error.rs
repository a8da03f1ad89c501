//! How a driver call fails.

/// The result of a driver call.
pub type DeviceResult<T = ()> = Result<T, DeviceError>;

/// Why a driver call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// The device has too little free memory. Only this error makes the allocator flush its cache.
    #[error("the device is out of memory")]
    OutOfMemory,
    /// An argument names nothing that the call accepts, such as an address inside an allocation.
    #[error("the driver refused an argument")]
    InvalidValue,
    /// There is no such device.
    #[error("there is no such device")]
    InvalidDevice,
    /// A stream, event or graph does not exist, or belongs to another device.
    #[error("a stream, event or graph is destroyed or belongs to another device")]
    InvalidHandle,
    /// The call needs a current device and the thread has none.
    #[error("the thread has no current device")]
    NoCurrentDevice,
    /// The call is not allowed during a graph capture.
    #[error("the call is not allowed during a graph capture")]
    CaptureForbids,
    /// An earlier error spoiled the capture, which can now only be ended.
    #[error("an earlier error spoiled the graph capture")]
    CaptureInvalidated,
    /// The driver lacks the operation.
    #[error("the driver does not support the operation")]
    Unsupported,
    /// A kernel faulted, and later calls on its device fail the same way, virtual memory aside.
    #[error("an earlier kernel fault left the device unusable (driver error {code})")]
    Sticky {
        /// The driver's own code; CUDA's illegal address is 700.
        code: i32,
    },
    /// The driver has shut down, as it does while the process exits.
    #[error("the driver has shut down")]
    ShutDown,
    /// The process forked after the driver started, and the child cannot use it.
    #[error("the process forked after the driver started")]
    Forked,
    /// Any other failure. The same call may succeed later.
    #[error("driver error {code}")]
    Other {
        /// The driver's own code.
        code: i32,
    },
}
