//! The driver under the buffers, beside cudarc's own memory.

use cudarc::driver::DevicePtr;
use vramsim_core::device::{DeviceApi, DeviceError, StreamOrderedPools};
use vramsim_gpu::{CudaDevice, Result};

#[test]
#[ignore = "needs a GPU"]
fn the_driver_tells_the_allocator_its_mode() -> Result<()> {
    crate::rig::with_gpu("", |rig| {
        let driver = CudaDevice::new()?;
        assert!(!driver.has_undeclared_uses());
        let driver = driver.with_undeclared_uses().on_same_contexts();
        assert!(driver.has_undeclared_uses());
        let handle = rig.main.cuda().cu_stream();
        // SAFETY: the rig's stream outlives the driver.
        let borrowed = unsafe { driver.borrow_stream(handle) };
        assert!(driver.may_have_vanished(borrowed));
        rig.stall(rig.main.cuda())?;
        assert_eq!(driver.query_stream(borrowed), Ok(false));
        // SAFETY: as above.
        assert!(!driver.may_have_vanished(unsafe { driver.adopt_stream(handle) }));
        Ok(())
    })
}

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
