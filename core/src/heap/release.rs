//! Giving memory back: the free blocks that a back end picks, and everything at teardown.

use super::Heap;
use super::blocks::BlockId;
use super::pools::PoolSlot;
use super::release_queue::Resource;
use super::segments::Origin;
use crate::SizeClass;
use crate::device::DeviceResult;
use crate::driver::Driver;

impl Heap {
    /// A pool's free blocks of one class, in PyTorch's order: by stream, size and address.
    pub fn free_blocks(&self, pool: PoolSlot, class: SizeClass) -> Vec<BlockId> {
        let arenas = self.pools[pool].arenas(class);
        arenas.flat_map(|arena| self.pools[arena].free.at_least(&self.blocks, 0)).collect()
    }

    /// Passes the whole segments among these free blocks to `release_segment`, and then unmaps the
    /// whole pages inside the others. If there are any, `when_idle` runs first, with the device idle.
    pub fn release_blocks(
        &mut self,
        driver: &Driver,
        free: &[BlockId],
        mut release_segment: impl FnMut(&mut Self, BlockId),
        when_idle: impl FnOnce(&mut Self),
    ) -> DeviceResult {
        let runs: Vec<_> =
            free.iter().filter_map(|&id| Some((id, self.whole_pages(id)?))).collect();
        for &id in free {
            if self.blocks[id].is_releasable() {
                release_segment(self, id);
            }
        }
        if !runs.is_empty() {
            // Unmapping does not wait for work, and the blocks' streams may be destroyed by now.
            driver.device()?.synchronize_device()?;
            when_idle(self);
        }
        for (id, pages) in runs {
            self.unmap_within(id, pages);
        }
        Ok(())
    }

    pub fn release_spare_events(&mut self) {
        for (device, event) in self.events.drain() {
            self.release_queue.push(Resource::Event(device, event));
        }
    }

    /// Leaks every segment, which is safer than releasing memory that running work may use.
    pub fn leak_segments(&mut self) {
        self.segments.clear();
    }

    /// Says whether teardown has memory that it may unmap or free in stream order. Unlike a plain
    /// free those do not wait for work, so this waits for the device if there is any such memory.
    pub fn wait_for_teardown(&self, driver: &Driver, backend_must_wait: bool) -> bool {
        let must_wait = backend_must_wait || !self.pages.is_empty();
        !self.segments.is_empty() && (!must_wait || driver.wait_until_idle(self.device))
    }

    /// Queues every segment for the driver, in use or not; unless `is_idle`, only the plain ones.
    /// `release_own` gets the first block of each one that the back end made.
    pub fn release_all_segments(
        &mut self,
        is_idle: bool,
        mut release_own: impl FnMut(&mut Self, BlockId),
    ) {
        for segment in std::mem::take(&mut self.segments).into_values() {
            let span = self.extent(&segment);
            let (address, size_bytes) = (span.start, span.end - span.start);
            match segment.origin {
                Origin::Plain(source) => {
                    self.release_queue.push(Resource::Segment { address, size_bytes, source });
                }
                _ if !is_idle => {}
                Origin::Pages(page_bytes) => {
                    self.release_pages(span, page_bytes);
                    self.release_queue.push(Resource::Addresses { address, size_bytes });
                }
                Origin::Backend => release_own(self, segment.first),
            }
        }
    }
}
