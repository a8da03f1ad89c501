//! Laying blocks out as a description says, bypassing the search.

use super::blocks::{BlockId, Marks, State};
use super::ledger::Fragments;
use super::{DeviceCache, Driver, Want};
use crate::settings::{ALIGNMENT_BYTES, MAX_REQUEST_BYTES};
use crate::{BlockInfo, BlockState, Error, PoolId, PoolOptions, Request, Result, SegmentInfo};

fn bad_layout(segment: &SegmentInfo, problem: &'static str) -> Error {
    Error::BadLayout { address: segment.address, problem }
}

/// Checks that the segments are disjoint and that aligned blocks tile each of them.
fn check_shapes(segments: &[SegmentInfo]) -> Result<()> {
    let mut sorted: Vec<_> = segments.iter().collect();
    sorted.sort_by_key(|segment| segment.address);
    let mut previous_end = 0;
    for segment in sorted {
        let end = segment.blocks.iter().try_fold(segment.address, |next, block| {
            let is_sound = block.address == next
                && block.size_bytes.is_multiple_of(ALIGNMENT_BYTES)
                && (1..=MAX_REQUEST_BYTES).contains(&block.size_bytes)
                && (block.state == BlockState::Free || block.requested_bytes <= block.size_bytes);
            next.checked_add(block.size_bytes).filter(|_| is_sound)
        });
        let end =
            end.filter(|&end| end > segment.address && end - segment.address == segment.size_bytes);
        let end = end.ok_or_else(|| bad_layout(segment, "is not tiled by aligned blocks"))?;
        if segment.address < std::mem::replace(&mut previous_end, end) {
            return Err(bad_layout(segment, "overlaps another"));
        }
    }
    Ok(())
}

impl DeviceCache {
    /// Makes a pool's blocks what `saved` says. Nothing changes if it is refused.
    pub fn restore_pool(
        &mut self,
        driver: &mut Driver<'_>,
        pool: PoolId,
        saved: &[SegmentInfo],
    ) -> Result<()> {
        check_shapes(saved)?;
        let mut current = self.segments();
        current.retain(|segment| segment.pool == pool);
        for segment in saved {
            let after = current.partition_point(|held| held.address <= segment.address);
            let end = segment.address + segment.size_bytes;
            let covering = current[..after].last().filter(|held| {
                end <= held.address + held.size_bytes
                    && segment.address.is_multiple_of(ALIGNMENT_BYTES)
            });
            covering.ok_or_else(|| bad_layout(segment, "is no longer part of the pool"))?;
        }
        let blocks = current.iter().flat_map(|segment| &segment.blocks);
        let in_use = blocks.filter(|block| block.state != BlockState::Free).map(|block| {
            let id = self.held.find(&self.blocks, block.address);
            let id = id.filter(|&id| !self.blocks[id].marks.has(Marks::STREAM_USES));
            id.map(|_| block.address).ok_or(Error::BlockInUse { address: block.address })
        });
        for address in in_use.collect::<Result<Vec<_>>>()? {
            self.free(driver, address, None)?;
        }
        for segment in saved {
            // PyTorch allocates every saved block at its full size, then frees those that were free.
            self.carve_all(segment, segment.address, |block| Some(block.size_bytes));
            for block in segment.blocks.iter().filter(|block| block.state != BlockState::Allocated)
            {
                self.free(driver, block.address, None)?;
            }
        }
        Ok(())
    }

    /// Gets a new segment from the driver and lays it out like `runs`, whose addresses count from
    /// `base`. Returns the address that `base` became.
    pub fn rebuild_segment(
        &mut self,
        driver: &mut Driver<'_>,
        options: &PoolOptions,
        base: u64,
        runs: &[SegmentInfo],
    ) -> Result<u64> {
        check_shapes(runs)?;
        let Some(first) = runs.first() else {
            return Err(Error::BadLayout { address: base, problem: "has no memory" });
        };
        let pool = self.pools.attach(first.pool, options);
        let request = Request::new(1, self.device.stream(first.stream)).tagged(first.tag);
        let want = Want { class: first.size_class, ..self.want(&request, pool) };
        let address = if first.is_expandable {
            self.rebuild_range(driver, &want, base, runs)?
        } else if runs.len() == 1 && first.address == base {
            let id = self.add_plain_segment(driver, &want, first.size_bytes)?;
            self.blocks[id].address
        } else {
            return Err(bad_layout(first, "is not expandable, so it must be a single run"));
        };
        for run in runs {
            self.carve_all(run, address + (run.address - base), |block| {
                (block.state != BlockState::Free).then_some(block.requested_bytes)
            });
        }
        Ok(address)
    }

    fn rebuild_range(
        &mut self,
        driver: &mut Driver<'_>,
        want: &Want,
        base: u64,
        runs: &[SegmentInfo],
    ) -> Result<u64> {
        let page_bytes = self.settings.page_bytes(want.class);
        let range = self.reserve_range(driver, want, page_bytes)?;
        let (address, range_bytes) = (self.blocks[range].address, self.blocks[range].size_bytes);
        let is_whole_pages = |run: &SegmentInfo| {
            run.address.checked_sub(base).is_some_and(|offset| {
                offset.is_multiple_of(page_bytes)
                    && run.size_bytes.is_multiple_of(page_bytes)
                    && offset + run.size_bytes <= range_bytes
            })
        };
        if let Some(run) = runs.iter().find(|run| !is_whole_pages(run)) {
            self.return_range_if_unused(range);
            return Err(bad_layout(run, "is not whole pages of its expandable segment"));
        }
        for run in runs {
            let start = address + (run.address - base);
            let unmapped = self.block_covering(start).unwrap_or(range);
            self.map_within(driver, unmapped, start..start + run.size_bytes, run.tag)?;
        }
        Ok(address)
    }

    /// Allocates, in free memory from `start` on, each block for which a request size is given.
    fn carve_all(
        &mut self,
        segment: &SegmentInfo,
        start: u64,
        requested_bytes: impl Fn(&BlockInfo) -> Option<u64>,
    ) {
        let mut cursor = self.block_covering(start);
        for block in &segment.blocks {
            let (Some(free), Some(requested_bytes)) = (cursor, requested_bytes(block)) else {
                continue;
            };
            let id = self.split_free_at(free, start + (block.address - segment.address));
            self.hand_out(id, block.size_bytes, requested_bytes, block.tag);
            cursor = self.blocks.in_state(self.blocks[id].higher, State::Free);
        }
    }

    /// Returns the part of a free block that starts at `address`.
    pub(super) fn split_free_at(&mut self, id: BlockId, address: u64) -> BlockId {
        let low_bytes = address - self.blocks[id].address;
        if low_bytes == 0 {
            return id;
        }
        let (mut before, mut after) = (Fragments::default(), Fragments::default());
        before.add(&self.blocks[id]);
        self.unlist_free(id);
        let high = self.blocks.split(id, low_bytes);
        for part in [id, high] {
            after.add(&self.blocks[part]);
            self.list_free(part);
        }
        self.ledger.fragments_changed(&self.blocks[id], before, after);
        high
    }
}
