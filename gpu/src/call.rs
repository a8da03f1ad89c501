//! Making one driver call.

use std::mem::MaybeUninit;

use vramsim_core::device::{DeviceError, DeviceResult};

use crate::process;
use crate::sys::{self, CUresult, CUstreamCaptureMode};

/// In the child of a fork, a driver call can crash and a lock can be held for ever.
pub(crate) fn refuse_after_fork() -> DeviceResult<()> {
    if process::forks() > 0 { Err(DeviceError::Forked) } else { Ok(()) }
}

/// Makes a call, unless this is the child of a fork.
pub(crate) fn call(function: impl FnOnce() -> CUresult) -> DeviceResult<()> {
    refuse_after_fork()?;
    Err(match function() {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => DeviceError::OutOfMemory,
        CUresult::CUDA_ERROR_INVALID_VALUE => DeviceError::InvalidValue,
        CUresult::CUDA_ERROR_INVALID_DEVICE => DeviceError::InvalidDevice,
        CUresult::CUDA_ERROR_INVALID_HANDLE => DeviceError::InvalidHandle,
        CUresult::CUDA_ERROR_INVALID_CONTEXT => DeviceError::NoCurrentDevice,
        CUresult::CUDA_ERROR_NOT_SUPPORTED => DeviceError::Unsupported,
        CUresult::CUDA_ERROR_DEINITIALIZED => DeviceError::ShutDown,
        CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED => DeviceError::CaptureInvalidated,
        other => match other as i32 {
            // The other errors of stream capture.
            900..=908 => DeviceError::CaptureForbids,
            // An uncorrectable memory error, and each way in which a kernel can fault.
            code @ (214 | 700 | 702 | 710 | 714..=719) => DeviceError::Sticky { code },
            code => DeviceError::Other { code },
        },
    })
}

/// Makes a call that returns its result through a pointer.
///
/// # Safety
///
/// If `function` succeeds it must have written a valid `T`.
pub(crate) unsafe fn fetch<T>(function: impl FnOnce(*mut T) -> CUresult) -> DeviceResult<T> {
    let mut result = MaybeUninit::uninit();
    call(|| function(result.as_mut_ptr()))?;
    // SAFETY: the call succeeded, and the caller promises that it then wrote the value.
    Ok(unsafe { result.assume_init() })
}

/// Runs `calls` in the relaxed capture mode. In CUDA's default mode, a graph capture that any
/// other library has open would forbid them.
pub(crate) fn relaxed<T>(calls: impl FnOnce() -> DeviceResult<T>) -> DeviceResult<T> {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: `mode` is a valid mode that outlives the call, which swaps it for the thread's.
    let mut exchange = || call(|| unsafe { sys::cuThreadExchangeStreamCaptureMode(&raw mut mode) });
    exchange()?;
    let result = calls();
    // A failure to put the mode back must not lose what the calls made.
    let _ = exchange();
    result
}

/// Makes one call that returns nothing, in the relaxed capture mode.
pub(crate) fn call_relaxed(function: impl FnOnce() -> CUresult) -> DeviceResult<()> {
    relaxed(|| call(function))
}

/// Safe code can hold references into managed memory, so nothing here may free it.
pub(crate) fn refuse_managed(address: u64) -> DeviceResult<()> {
    let (attribute, mut is_managed) =
        (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED, 0u32);
    // SAFETY: the call writes at most one integer. It fails on an unknown address, as the free will.
    let _ = call(|| unsafe {
        sys::cuPointerGetAttribute((&raw mut is_managed).cast(), attribute, address)
    });
    if is_managed == 0 { Ok(()) } else { Err(DeviceError::InvalidValue) }
}

pub(crate) fn size(size_bytes: u64) -> DeviceResult<usize> {
    usize::try_from(size_bytes).map_err(|_| DeviceError::OutOfMemory)
}
