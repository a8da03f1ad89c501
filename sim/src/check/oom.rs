//! Whether a request that ran out of memory could have been served.
//!
//! Every back end promises to release what it can and to try again. It cannot release a plain
//! allocation or a page that has a live block in it, or that a living private pool has.

use vramsim_core::{Bytes, DeviceId, OutOfMemory, Purpose};

use super::{Checker, Path, Rule};

impl Checker {
    pub(super) fn check_oom(&mut self, oom: &OutOfMemory) {
        let Some((request, pool)) = self.call.request else { return };
        let device = request.stream.device;
        if self.call.is_cached && !self.has_faults {
            let size = Bytes(request.size_bytes);
            return self.report(Rule::NeedlessOom, format!("{size} was freed, and then refused"));
        }
        // Without a reading, nothing shows how much the driver would have given.
        let memory = self.devices[device.0 as usize].memory;
        let unread = memory.map_or(u64::MAX, |info| info.total_bytes);
        let free_bytes = self.call.free_bytes.or((!self.call.was_refused_memory).then_some(unread));
        let Some(free_bytes) = free_bytes.filter(|_| !self.has_faults) else { return };
        if self.promises.has_small_ranges {
            return;
        }
        let is_workspace = request.purpose == Purpose::Workspace;
        let growth = self.growth(request.size_bytes, pool, !is_workspace);
        let fits = |released_bytes: u64| {
            growth.of_device_bytes <= free_bytes.saturating_add(released_bytes)
                && growth.of_limit_bytes <= self.bytes_under_limit(device, released_bytes)
        };
        // Releasing would spoil a capture. Before 2.13, PyTorch takes any pool's scope for one.
        let may_release = !is_workspace
            && !self.has_open_capture(|_| true)
            && (self.pools.scopes.is_empty() || !self.promises.follows_pytorch());
        // PyTorch then tries again only if oversize blocks alone made room for the whole request.
        if !may_release && self.call.has_released && self.promises.follows_pytorch() {
            return;
        }
        let allocated_bytes = self.devices[device.0 as usize].allocated_bytes;
        let idle_bytes = self.memory.committed_bytes(device).saturating_sub(allocated_bytes);
        let is_in_doubt = may_release && fits(idle_bytes);
        let releasable_bytes = if is_in_doubt { self.releasable_bytes(device) } else { 0 };
        if fits(releasable_bytes) {
            let room_bytes = self.bytes_under_limit(device, 0).min(free_bytes);
            let message = format!(
                "a request needs at most {}, with room for {} and {} more to release, yet {oom}",
                Bytes(growth.of_device_bytes),
                Bytes(room_bytes),
                Bytes(releasable_bytes),
            );
            self.report(Rule::NeedlessOom, message);
        }
        self.paths.reach_if(is_in_doubt, Path::OomFromFragmentation);
    }

    fn releasable_bytes(&self, device: DeviceId) -> u64 {
        let blocks = self.blocks.values().filter(|block| block.id.device == device);
        let live = blocks.map(|block| block.id.address..block.id.address + block.grant.size_bytes);
        self.memory.bytes_apart_from(device, live, |pool| self.pools.count(pool, 1) > 0)
    }
}
