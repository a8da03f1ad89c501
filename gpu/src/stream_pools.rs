//! The driver's own stream-ordered pools.

use vramsim_core::Stream;
use vramsim_core::device::{DeviceResult, DriverPool, DriverPoolUsage, StreamOrderedPools};

use crate::call::{call, call_relaxed, fetch, refuse_managed, relaxed, size};
use crate::handles::{Object, lock};
use crate::sys::{self, CUmemPool_attribute as Attribute};
use crate::{CudaDevice, cuda_12};

impl StreamOrderedPools for CudaDevice {
    fn create_pool(&self) -> DeviceResult<DriverPool> {
        let owner = self.current_gpu()?;
        let properties = cuda_12::pool_on(owner);
        relaxed(|| {
            // SAFETY: the call reads `properties` and writes a new pool.
            let pool = unsafe {
                let create = |pool| sys::cuMemPoolCreate(pool, &raw const properties);
                Object::create(create, sys::cuMemPoolDestroy)
            }?;
            let (attribute, mut keep_bytes) =
                (Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
            // SAFETY: the pool is alive, and this attribute is 64 bits wide.
            call(|| unsafe {
                sys::cuMemPoolSetAttribute(pool.raw(), attribute, (&raw mut keep_bytes).cast())
            })?;
            // The lock is kept until the pool is in the table, where a new peer looks it up.
            let mut peers = lock(&self.peers);
            peers.add_pool(owner, &pool)?;
            Ok(DriverPool(self.pools.insert(pool)))
        })
    }

    fn destroy_pool(&self, pool: DriverPool) -> DeviceResult<()> {
        self.pools.remove(pool.0).map(|()| lock(&self.peers).forget_pool(pool))
    }

    fn allocate_async(
        &self,
        pool: DriverPool,
        size_bytes: u64,
        stream: Stream,
    ) -> DeviceResult<u64> {
        let (stream, pool, size_bytes) =
            (self.stream(stream)?, self.pools.get(pool.0)?, size(size_bytes)?);
        // SAFETY: both objects are alive, and the call writes one address.
        unsafe {
            fetch(|address| {
                sys::cuMemAllocFromPoolAsync(address, size_bytes, pool.raw(), stream.raw())
            })
        }
    }

    fn free_async(&self, address: u64, stream: Stream) -> DeviceResult<()> {
        let stream = self.stream(stream)?;
        refuse_managed(address)?;
        // SAFETY: the stream is alive, and the driver checks the address.
        call(|| unsafe { sys::cuMemFreeAsync(address, stream.raw()) })
    }

    fn trim_pool(&self, pool: DriverPool, keep_bytes: u64) -> DeviceResult<()> {
        let (pool, keep_bytes) = (self.pools.get(pool.0)?, size(keep_bytes)?);
        // SAFETY: the pool is alive.
        call_relaxed(|| unsafe { sys::cuMemPoolTrimTo(pool.raw(), keep_bytes) })
    }

    fn pool_usage(&self, pool: DriverPool) -> DeviceResult<DriverPoolUsage> {
        let pool = self.pools.get(pool.0)?;
        // SAFETY: the pool is alive, and both attributes are 64 bits wide.
        let bytes = |attribute| unsafe {
            fetch(|bytes: *mut u64| sys::cuMemPoolGetAttribute(pool.raw(), attribute, bytes.cast()))
        };
        Ok(DriverPoolUsage {
            reserved_bytes: bytes(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?,
            used_bytes: bytes(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?,
        })
    }
}
