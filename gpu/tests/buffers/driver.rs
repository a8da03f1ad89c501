//! The driver under the buffers, beside cudarc's own memory.

use cudarc::driver::DevicePtr;
use vramsim_core::device::{DeviceApi, DeviceError, StreamOrderedPools};
use vramsim_gpu::{CudaDevice, Result};

#[test]
#[ignore = "needs a GPU"]
fn managed_memory_cannot_be_freed_from_under_its_references() -> Result<()> {
    crate::rig::with_gpu("", |rig| {
        // SAFETY: the elements are written before they are read.
        let mut managed = unsafe { rig.context.alloc_unified::<u32>(4, true) }?;
        managed.as_mut_slice()?.fill(7);
        let (address, driver) = (managed.device_ptr(rig.main.cuda()).0, CudaDevice::new()?);
        assert_eq!(driver.free(address), Err(DeviceError::InvalidValue));
        let freed = driver.free_async(address, vramsim_core::Stream::DEFAULT);
        assert_eq!(freed, Err(DeviceError::InvalidValue));
        assert_eq!(managed.as_slice()?, [7; 4]);
        Ok(())
    })
}
