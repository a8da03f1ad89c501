//! The real device.
#![allow(unsafe_code, reason = "the driver's boundary")]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use vramsim_core::device::DeviceError;
use vramsim_core::{Allocator, DeviceId, DeviceStream, Settings};
use vramsim_gpu::CudaDevice;
use vramsim_gpu::cudarc::driver::{CudaContext, CudaStream, result};

use crate::device::{Backend, Caller, Work};
use crate::{Result, Use};

/// One GPU, in its primary context. Nothing is checked here.
#[derive(Clone, Debug)]
pub struct Cuda(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    // Declared, and so dropped, before the streams that it has adopted.
    allocator: Allocator<CudaDevice>,
    streams: Mutex<BTreeMap<DeviceStream, Arc<CudaStream>>>,
    context: Arc<CudaContext>,
}

impl Cuda {
    /// Loads the driver, and builds an allocator with settings in PyTorch's grammar, which may be
    /// empty. With no driver or no such GPU it gives an error.
    pub fn new(ordinal: usize, conf: &str) -> Result<Self> {
        let settings = Settings::parse(conf).map_err(vramsim_core::Error::from)?;
        let allocator = Allocator::new(CudaDevice::new()?, settings)?;
        let context = CudaContext::new(ordinal)?;
        Ok(Self(Arc::new(Shared { allocator, streams: Mutex::default(), context })))
    }

    fn streams(&self) -> MutexGuard<'_, BTreeMap<DeviceStream, Arc<CudaStream>>> {
        self.0.streams.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Backend for Cuda {
    type Driver = CudaDevice;

    fn allocator(&self) -> (&Allocator<CudaDevice>, DeviceId) {
        (&self.0.allocator, DeviceId(self.0.context.ordinal() as u32))
    }

    fn create_stream(&self) -> Result<DeviceStream> {
        let (driver, stream) = (self.driver()?, self.0.context.new_stream()?);
        // SAFETY: the context is primary, and the stream is kept for longer than the driver.
        let id = self.allocator().1.stream(unsafe { driver.adopt_stream(stream.cu_stream()) });
        self.streams().insert(id, stream);
        Ok(id)
    }

    fn submit(&self, stream: DeviceStream, work: Work<'_>, _: Caller) -> Result {
        self.driver()?;
        let stream = self.streams().get(&stream).cloned().ok_or(DeviceError::InvalidHandle)?;
        let on = stream.cu_stream();
        // SAFETY: each range is of a live buffer, and as long as the other side of its copy. The
        // driver is done with pageable memory when an upload returns, and a download is waited for.
        unsafe {
            match work {
                Work::Kernel(_, launch) => launch(&stream),
                Work::Download(from, _) if from.bytes().is_empty() => stream.synchronize(),
                Work::Download(from, to) => result::memcpy_dtoh_async(to, from.address(), on)
                    .and_then(|()| result::stream::synchronize(on)),
                Work::Zero(to) | Work::Upload(_, to) | Work::Copy(_, to)
                    if to.bytes().is_empty() =>
                {
                    Ok(())
                }
                Work::Zero(to) => result::memset_d8_async(to.address(), 0, to.bytes().len(), on),
                // The caller's memory may be pinned, and so be read after the borrow has ended.
                Work::Upload(from, to) => {
                    result::memcpy_htod_async(to.address(), &Vec::from(from), on)
                }
                Work::Copy(from, to) => {
                    result::memcpy_dtod_async(to.address(), from.address(), to.bytes().len(), on)
                }
            }
        }?;
        Ok(())
    }

    fn before_free(&self, _: Use, _: DeviceStream, _: &[DeviceStream]) {}
}
