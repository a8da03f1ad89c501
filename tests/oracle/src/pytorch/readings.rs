//! PyTorch's events and segments, in our types.

use std::collections::BTreeMap;

use vramsim_core::{
    Action, BlockInfo, BlockState, DeviceId, PoolId, SegmentInfo, SizeClass, Stream,
};

use super::{Function, Thrown, Torch};

/// In the order of PyTorch's own numbers.
const ACTIONS: [Action; 9] = [
    Action::Alloc,
    Action::FreeRequested,
    Action::FreeCompleted,
    Action::SegmentAlloc,
    Action::SegmentFree,
    Action::SegmentMap,
    Action::SegmentUnmap,
    Action::Snapshot,
    Action::Oom,
];

/// One event of a device's history, from either allocator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Trace {
    pub device: DeviceId,
    pub action: Action,
    pub address: u64,
    pub size_bytes: u64,
    pub stream: Stream,
}

impl Torch {
    /// The events since the last call, device by device.
    pub fn drain_events(&self) -> Result<Vec<Trace>, Thrown> {
        let words = self.library.call(Function::DrainEvents, &[])?;
        let trace = |&[device, action, address, size_bytes, stream]: &[u64; 5]| {
            let (device, action) = (DeviceId(device as u32), ACTIONS[action as usize]);
            Trace { device, action, address, size_bytes, stream: Stream(stream) }
        };
        let mut events: Vec<_> = words.as_chunks().0.iter().map(trace).collect();
        events.sort_by_key(|event| event.device);
        Ok(events)
    }

    /// The bytes that each private pool has reserved, if this release counts them.
    pub fn pool_sizes(&self, device: DeviceId) -> Result<Option<BTreeMap<PoolId, u64>>, Thrown> {
        if !self.counts_pools {
            return Ok(None);
        }
        let words = self.library.call(Function::LaterStats, &[device.0.into()])?;
        let pools = words[1..].as_chunks::<13>().0.iter().map(|pool| (PoolId(0, pool[0]), pool[1]));
        Ok(Some(pools.filter(|&(_, size_bytes)| size_bytes > 0).collect()))
    }

    /// Every device's segments, in address order.
    pub fn segments(&self) -> Result<Vec<SegmentInfo>, Thrown> {
        const STATES: [BlockState; 3] =
            [BlockState::Free, BlockState::PendingFree, BlockState::Allocated];
        let words = self.library.call(Function::Segments, &[])?;
        let (mut rest, mut segments) = (&words[..], Vec::new());
        while let Some((&head, tail)) = rest.split_first_chunk() {
            let [device, mut address, size_bytes, stream, pool, is_large, is_expandable, count] =
                head;
            let class = if is_large == 1 { SizeClass::Large } else { SizeClass::Small };
            let mut segment = SegmentInfo::new(DeviceId(device as u32), address, size_bytes, class);
            (segment.stream, segment.pool) = (Stream(stream), PoolId(0, pool));
            segment.is_expandable = is_expandable == 1;
            let blocks;
            (blocks, rest) = tail.split_at(3 * count as usize);
            for &[size_bytes, requested_bytes, state] in blocks.as_chunks().0 {
                let mut block = BlockInfo::new(address, size_bytes, STATES[state as usize]);
                // A free block keeps the request of some earlier owner.
                block.requested_bytes = if state == 0 { size_bytes } else { requested_bytes };
                segment.blocks.push(block);
                address += size_bytes;
            }
            segments.push(segment);
        }
        segments.sort_by_key(|segment| (segment.device, segment.address));
        Ok(segments)
    }
}
