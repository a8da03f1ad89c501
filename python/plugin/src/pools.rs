//! Private pools as PyTorch sees them.
//!
//! PyTorch counts a pool's holders on each device apart. Opening a scope adds one, and closing it
//! does not take it back. The core gets one count for all of them together.
//!
//! Lock order: the holders, then a device's scopes, then the core's locks.

use std::collections::BTreeSet;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use vramsim_core::{
    BlockState, DeviceApi, DeviceId, Error, PoolId, PoolOptions, Result, Route, SegmentInfo,
    SegmentSource,
};

use crate::TorchAllocator;
use crate::scopes::{Filter, Held};

/// The state of a pool's blocks on one device.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pool: PoolId,
    segments: Vec<SegmentInfo>,
}

/// What restoring a checkpoint did. An address can be in both lists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Restored {
    /// The blocks that were allocated before.
    pub freed: BTreeSet<u64>,
    /// The blocks that are allocated now.
    pub allocated: BTreeSet<u64>,
}

impl<D: DeviceApi> TorchAllocator<D> {
    /// Adds a holder on a device. The first on any device creates the pool, with its `source`.
    pub fn hold_pool(
        &self,
        device: DeviceId,
        pool: PoolId,
        source: Option<Arc<dyn SegmentSource>>,
    ) -> Result<()> {
        self.device(device)?;
        let mut pools = self.holders.lock();
        let held = match pools.entry(pool) {
            Entry::Occupied(held) => held.into_mut(),
            Entry::Vacant(new) => {
                let options = source.into_iter().fold(PoolOptions::default(), PoolOptions::source);
                self.core.raw().create_pool(pool, options.clone())?;
                new.insert(Held { options, ..Held::default() })
            }
        };
        *held.counts.entry(device).or_default() += 1;
        Ok(())
    }

    /// Removes a holder from a device.
    pub fn release_pool(&self, device: DeviceId, pool: PoolId) -> Result<()> {
        let mut pools = self.holders.lock();
        let counts = &mut pools.get_mut(&pool).ok_or(Error::UnknownPool(pool))?.counts;
        let count = counts.get_mut(&device).ok_or(Error::UnknownPool(pool))?;
        *count -= 1;
        if *count == 0 {
            counts.remove(&device);
            // A capture that failed can leave its scope open, which would stop every release.
            let _ = self.end_scope(device, pool);
        }
        if counts.is_empty() {
            pools.remove(&pool);
            self.core.raw().release_pool(pool)?;
        }
        Ok(())
    }

    /// A pool's holders on one device.
    pub fn pool_use_count(&self, device: DeviceId, pool: PoolId) -> usize {
        let pools = self.holders.lock();
        pools.get(&pool).and_then(|held| held.counts.get(&device).copied()).unwrap_or(0)
    }

    /// Changes a held pool's options.
    pub fn configure_pool(
        &self,
        pool: PoolId,
        change: impl FnOnce(PoolOptions) -> PoolOptions,
    ) -> Result<()> {
        let mut pools = self.holders.lock();
        let held = pools.get_mut(&pool).ok_or(Error::UnknownPool(pool))?;
        held.options = change(held.options.clone());
        self.core.raw().set_pool_options(pool, held.options.clone())
    }

    /// Holds a pool, and sends it the device's requests that `filter` accepts.
    pub fn begin_scope(
        &self,
        device: DeviceId,
        pool: PoolId,
        filter: Filter,
        for_capture: bool,
    ) -> Result<()> {
        self.hold_pool(device, pool, None)?;
        let begun = self.device(device)?.scopes.change(|open| {
            self.core.raw().begin_scope(device, pool, Route::Named { for_capture })?;
            open.push((pool, filter));
            Ok(())
        });
        begun.or_else(|error| self.release_pool(device, pool).and(Err(error)))
    }

    /// Ends a scope. The pool stays held.
    pub fn end_scope(&self, device: DeviceId, pool: PoolId) -> Result<()> {
        self.device(device)?.scopes.change(|open| {
            open.retain(|&(other, _)| other != pool);
            self.core.raw().end_scope(device, pool)
        })
    }

    /// The addresses of a pool's allocated blocks on a device.
    pub fn live_blocks(&self, device: DeviceId, pool: PoolId) -> Result<BTreeSet<u64>> {
        let segments = self.core.segments(device)?;
        Ok(allocated_in(segments.iter().filter(|segment| segment.pool == pool)))
    }

    /// Saves the state of a pool's blocks, as `torch.compile` does after each graph.
    pub fn checkpoint(&self, device: DeviceId, pool: PoolId) -> Result<Checkpoint> {
        Ok(Checkpoint { pool, segments: self.core.raw().checkpoint_pool(device, pool)? })
    }

    /// Makes the pool's blocks what they were at the checkpoint.
    pub fn restore(&self, device: DeviceId, checkpoint: &Checkpoint) -> Result<Restored> {
        let Checkpoint { pool, segments } = checkpoint;
        // Saving again first completes the frees that a capture left parked.
        let freed = allocated_in(&self.core.raw().checkpoint_pool(device, *pool)?);
        self.core.raw().restore_pool(device, *pool, segments)?;
        Ok(Restored { freed, allocated: allocated_in(segments) })
    }
}

fn allocated_in<'a>(segments: impl IntoIterator<Item = &'a SegmentInfo>) -> BTreeSet<u64> {
    let blocks = segments.into_iter().flat_map(|segment| &segment.blocks);
    blocks.filter(|block| block.state == BlockState::Allocated).map(|block| block.address).collect()
}
