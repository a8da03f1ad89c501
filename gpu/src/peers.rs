//! Which GPUs may use another's memory.
//!
//! Enabling peer access between contexts covers plain allocations only. Each mapping and each pool
//! needs a grant of its own, so they are listed here for a peer that comes later.

use std::collections::{BTreeMap, BTreeSet};

use cudarc::driver::sys::{self, CUdevice, CUmemAccessDesc, CUmemPoolHandle_st};
use vramsim_core::DeviceId;
use vramsim_core::device::{DeviceError, DeviceResult, DriverPool};

use crate::call::{call, relaxed, size};
use crate::handles::{Object, lock};
use crate::{CudaDevice, cuda_12};

#[derive(Debug, Default)]
pub(crate) struct Peers {
    /// Each owner with each other GPU that may use its memory.
    pairs: BTreeSet<(CUdevice, CUdevice)>,
    /// The end and the owner of each range that has been granted, by its start. None overlap.
    ranges: BTreeMap<u64, (u64, CUdevice)>,
    pools: BTreeMap<u64, CUdevice>,
}

impl CudaDevice {
    /// Lets `user`'s kernels read and write `owner`'s mapped pages and pools, now and from now on.
    ///
    /// Plain allocations need the driver's own `cuCtxEnablePeerAccess` instead.
    pub fn share_with_peer(&self, owner: DeviceId, user: DeviceId) -> DeviceResult<()> {
        let gpu = |id: DeviceId| self.gpus.get(id.0 as usize).ok_or(DeviceError::InvalidDevice);
        let (owner, user) = (gpu(owner)?.handle, gpu(user)?.handle);
        relaxed(|| {
            let mut peers = lock(&self.peers);
            if owner == user || peers.pairs.contains(&(owner, user)) {
                return Ok(());
            }
            for (&start, &(end, _)) in peers.ranges.iter().filter(|(_, range)| range.1 == owner) {
                open_range(start, end - start, &[full_access(user)])?;
            }
            for (&pool, _) in peers.pools.iter().filter(|&(_, &gpu)| gpu == owner) {
                open_pool(&*self.pools.get(pool)?, user)?;
            }
            peers.pairs.insert((owner, user));
            Ok(())
        })
    }
}

impl Peers {
    fn users_of(&self, owner: CUdevice) -> impl Iterator<Item = CUdevice> {
        self.pairs.iter().filter(move |pair| pair.0 == owner).map(|pair| pair.1)
    }

    /// Opens a mapped range to its owner and the owner's peers.
    pub fn grant(&mut self, owner: CUdevice, address: u64, size_bytes: u64) -> DeviceResult<()> {
        let access: Vec<_> = self.users_of(owner).chain([owner]).map(full_access).collect();
        relaxed(|| open_range(address, size_bytes, &access))?;
        self.forget_range(address, size_bytes);
        self.ranges.insert(address, (address.saturating_add(size_bytes), owner));
        Ok(())
    }

    pub fn forget_range(&mut self, address: u64, size_bytes: u64) {
        let end = address.saturating_add(size_bytes);
        while let Some((&start, &(old_end, owner))) =
            self.ranges.range(..end).next_back().filter(|(_, range)| range.0 > address)
        {
            self.ranges.remove(&start);
            let rests = [(start, address), (end, old_end)].into_iter();
            let rests = rests.filter(|(start, end)| start < end);
            self.ranges.extend(rests.map(|(start, end)| (start, (end, owner))));
        }
    }

    pub fn add_pool(
        &mut self,
        owner: CUdevice,
        pool: &Object<CUmemPoolHandle_st>,
    ) -> DeviceResult<()> {
        self.users_of(owner).try_for_each(|user| open_pool(pool, user))?;
        self.pools.insert(pool.raw().addr() as u64, owner);
        Ok(())
    }

    pub fn forget_pool(&mut self, pool: DriverPool) {
        self.pools.remove(&pool.0);
    }
}

fn full_access(gpu: CUdevice) -> CUmemAccessDesc {
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    CUmemAccessDesc { location: cuda_12::location_of(gpu), flags }
}

fn open_range(address: u64, size_bytes: u64, access: &[CUmemAccessDesc]) -> DeviceResult<()> {
    let size_bytes = size(size_bytes)?;
    // SAFETY: the call reads the descriptions, and checks that the range is mapped.
    call(|| unsafe { sys::cuMemSetAccess(address, size_bytes, access.as_ptr(), access.len()) })
}

fn open_pool(pool: &Object<CUmemPoolHandle_st>, user: CUdevice) -> DeviceResult<()> {
    let access = full_access(user);
    // SAFETY: the pool is alive, and the call reads the one description.
    call(|| unsafe { sys::cuMemPoolSetAccess(pool.raw(), &raw const access, 1) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unmapping_cuts_the_ranges_that_it_meets() {
        let ranges = BTreeMap::from([(0, (40, 0)), (40, (60, 1)), (80, (100, 0))]);
        let mut peers = Peers { ranges, ..Peers::default() };
        peers.forget_range(10, 10);
        peers.forget_range(30, 60);
        assert_eq!(Vec::from_iter(peers.ranges), [(0, (10, 0)), (20, (30, 0)), (90, (100, 0))]);
    }
}
