//! Read-only views of a device's cache.

use super::blocks::{BlockId, State};
use super::{DeviceCache, Want};
use crate::device::MemoryInfo;
use crate::{
    Allocation, Backend, BlockInfo, BlockState, Breakdown, Error, OutOfMemory, Refusal,
    SegmentInfo, Stats, Warning,
};

impl DeviceCache {
    pub fn stats(&self) -> Stats {
        Stats { unreturned_bytes: self.returns.memory_bytes(), ..self.ledger.stats() }
    }

    pub fn warnings(&self) -> Vec<Warning> {
        let (settings, is_compact) = (&self.settings, self.settings.backend() == Backend::Compact);
        let is_inert = settings.collection_threshold().is_some() && !self.limit.is_set();
        let needs_compact = |key| Warning::NeedsCompact { key };
        let all = [
            (is_inert, Warning::CollectionWithoutLimit),
            (settings.expandable_segments() && !self.has_virtual_memory, Warning::NoVirtualMemory),
            (is_compact && !self.has_virtual_memory, Warning::CompactWithoutVirtualMemory),
            (!is_compact && settings.slack.is_some(), needs_compact("slack_fraction")),
            (!is_compact && settings.compact_page_bytes.is_some(), needs_compact("page_size_mb")),
            (!is_compact && settings.guards_blocks, needs_compact("guard_blocks")),
        ];
        all.into_iter().filter_map(|(holds, warning)| holds.then_some(warning)).collect()
    }

    /// Whether the block with this address and serial number is still allocated.
    pub fn holds(&self, address: u64, serial: u32) -> bool {
        self.held.find(&self.blocks, address).is_some_and(|id| self.has_serial(id, Some(serial)))
    }

    pub fn allocation_at(&self, address: u64) -> Option<Allocation> {
        let block = &self.blocks[self.held.find(&self.blocks, address)?];
        Some(Allocation { address, size_bytes: block.size_bytes, serial: block.stamp })
    }

    /// In address order. An expandable segment appears once per run of mapped pages.
    pub fn segments(&self) -> Vec<SegmentInfo> {
        let mut described = Vec::with_capacity(self.segments.len());
        for segment in self.segments.values() {
            let ids: Vec<_> = self.blocks.upwards(segment.first).collect();
            for run in ids.split(|&id| self.blocks[id].state == State::Unmapped) {
                let (Some(&first), Some(&last)) = (run.first(), run.last()) else { continue };
                let first = &self.blocks[first];
                let arena = &self.pools[first.arena];
                described.push(SegmentInfo {
                    device: self.device,
                    address: first.address,
                    size_bytes: self.blocks[last].end() - first.address,
                    stream: arena.stream,
                    pool: arena.pool_id,
                    size_class: arena.class,
                    is_expandable: first.is_expandable,
                    tag: segment.tag,
                    blocks: run.iter().map(|&id| self.describe(id)).collect(),
                });
            }
        }
        described
    }

    fn describe(&self, id: BlockId) -> BlockInfo {
        let block = &self.blocks[id];
        let free = BlockInfo::new(block.address, block.size_bytes, BlockState::Free);
        let in_use = |state| BlockInfo {
            requested_bytes: block.requested_bytes,
            state,
            tag: block.tag,
            ..free
        };
        match block.state {
            State::Allocated => in_use(BlockState::Allocated),
            State::Pending => in_use(BlockState::PendingFree),
            State::Free | State::Unmapped => free,
        }
    }

    #[cold]
    pub(super) fn out_of_memory(
        &self,
        want: &Want,
        refusal: Refusal,
        memory: Option<MemoryInfo>,
    ) -> Error {
        Error::OutOfMemory(Box::new(OutOfMemory {
            device: self.device,
            requested_bytes: want.requested_bytes,
            segment_bytes: self.segment_bytes(want).max(want.requested_bytes),
            refusal,
            limit_bytes: self.limit.bytes(),
            memory,
            breakdown: self.breakdown(want),
        }))
    }

    fn breakdown(&self, want: &Want) -> Breakdown {
        let fragmented_bytes = self.driver_pool.idle_bytes();
        let mut parts = Breakdown { fragmented_bytes, ..Breakdown::default() };
        for id in self.segments.values().flat_map(|segment| self.blocks.upwards(segment.first)) {
            let block = &self.blocks[id];
            let arena = &self.pools[block.arena];
            *match block.state {
                State::Unmapped => continue,
                State::Allocated => &mut parts.allocated_bytes,
                State::Pending => &mut parts.pending_bytes,
                State::Free if arena.pool != want.pool => &mut parts.other_pools_bytes,
                State::Free if arena.stream != want.stream => &mut parts.other_streams_bytes,
                State::Free => {
                    parts.largest_fragment_bytes =
                        parts.largest_fragment_bytes.max(block.size_bytes);
                    &mut parts.fragmented_bytes
                }
            } += block.size_bytes;
        }
        // What is left is the padding before guarded blocks.
        let reserved_bytes = self.ledger.stats.reserved_bytes.all.current;
        parts.fragmented_bytes += reserved_bytes.saturating_sub(parts.reserved_bytes());
        parts
    }
}
