//! Telling the driver about PyTorch's streams and threads.

use std::cell::Cell;

use vramsim_core::device::{CurrentDevice, DeviceResult};
use vramsim_core::{DeviceApi, DeviceId, DeviceStream, Stream};
use vramsim_gpu::CudaDevice;

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct TorchStream {
    handle: u64,
    device: u32,
    /// PyTorch never destroys its own streams, but an `ExternalStream` can go at any time.
    is_external: bool,
}

thread_local! {
    /// The stream of this thread's latest request. It has no destructor, so it works during exit.
    static LATEST: Cell<Option<TorchStream>> = const { Cell::new(None) };
}

impl TorchStream {
    fn named(self) -> DeviceStream {
        DeviceId(self.device).stream(Stream(self.handle))
    }

    /// # Safety
    ///
    /// The stream must be alive, and stay so for ever unless it is external.
    pub unsafe fn introduce(self, driver: &CudaDevice) -> DeviceStream {
        let raw = std::ptr::with_exposed_provenance_mut(self.handle as usize);
        match (self.handle, self.is_external) {
            // The default streams, which the driver always knows.
            (0..=2, _) => {}
            // SAFETY: the caller answers for it now, and PyTorch's rule for `record_stream` later.
            (_, true) => _ = unsafe { driver.borrow_stream(raw) },
            // SAFETY: the caller promises that it is never destroyed.
            (_, false) => _ = unsafe { driver.adopt_stream(raw) },
        }
        self.named()
    }

    /// The same for a request, which is for the device that PyTorch calls the thread's current one.
    ///
    /// # Safety
    ///
    /// As for [`Self::introduce`].
    #[inline]
    pub unsafe fn for_request(self, driver: &CudaDevice) -> DeviceStream {
        if LATEST.get() != Some(self) {
            // SAFETY: the caller promises the same.
            unsafe { self.introduce(driver) };
            // If that fails so does the request, with a fuller error.
            LATEST.set(bind_thread(driver, DeviceId(self.device)).ok().map(|()| self));
        }
        self.named()
    }
}

/// Libraries rely on a thread that has allocated having a context, as `cudaMalloc` leaves it.
fn bind_thread(driver: &CudaDevice, device: DeviceId) -> DeviceResult<()> {
    match driver.current_device()? {
        CurrentDevice::None => driver.set_current_device(CurrentDevice::Device(device)),
        _ => Ok(()),
    }
}
