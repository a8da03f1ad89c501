//! The limit on reserved memory, and the bounds on a workspace offer.

use vramsim_core::{Bytes, DeviceId, DeviceStream, Purpose, Request};

use super::{Checker, Path, Rule};

#[derive(Clone, Copy, Default)]
pub(super) enum Cap {
    #[default]
    None,
    Bytes(u64),
    Fraction(f64),
}

/// The last value that a settings string gives to a key.
pub(super) fn setting<T: std::str::FromStr>(text: &str, key: &str) -> Option<T> {
    let mut pairs = text.rsplit(',').filter_map(|pair| pair.split_once(':'));
    pairs.find(|(name, _)| name.trim() == key)?.1.trim().parse().ok()
}

pub(super) struct WorkspaceBounds {
    largest_bytes: u64,
    headroom_bytes: u64,
}

impl Default for WorkspaceBounds {
    fn default() -> Self {
        Self { largest_bytes: 1 << 30, headroom_bytes: 256 << 20 }
    }
}

impl WorkspaceBounds {
    pub fn follow(&mut self, settings: &str) {
        let bytes = |key| setting::<u64>(settings, key).map(|mib| mib.saturating_mul(1 << 20));
        self.largest_bytes = bytes("max_workspace_mb").unwrap_or(self.largest_bytes);
        self.headroom_bytes = bytes("workspace_headroom_mb").unwrap_or(self.headroom_bytes);
    }
}

impl Checker {
    fn limit_bytes(&self, device: DeviceId) -> Option<u64> {
        let state = &self.devices[device.0 as usize];
        match state.cap {
            Cap::None => None,
            Cap::Bytes(limit_bytes) => Some(limit_bytes),
            // An allocator that never asked for the device's size cannot have kept to a share.
            Cap::Fraction(share) => (share < 1.0)
                .then(|| (share * state.memory.map_or(0, |info| info.total_bytes) as f64) as u64),
        }
    }

    /// Checks a device on which the allocator has just grown.
    pub(super) fn check_limit(&mut self, device: DeviceId) {
        let Some(limit_bytes) = self.limit_bytes(device) else { return };
        let excess_bytes = self.memory.committed_bytes(device).saturating_sub(limit_bytes);
        if excess_bytes == 0 {
            return;
        }
        // PyTorch tests the size of a plain segment, and then maps whole pages.
        if self.follows_pytorch && excess_bytes < self.call.page_bytes {
            self.paths.reach(Path::LimitPassedByLessThanAPage);
        } else {
            let (excess, limit) = (Bytes(excess_bytes), Bytes(limit_bytes));
            self.report(
                Rule::Limit,
                format!("device {device} grew {excess} past its {limit} limit"),
            );
        }
    }

    pub(super) fn check_offer(&mut self, stream: DeviceStream, offer_bytes: u64) {
        let device = stream.device;
        self.used.extend([device]);
        self.digest.add(offer_bytes);
        self.offer = Some(Request::new(offer_bytes, stream).for_purpose(Purpose::Workspace));
        let state = &self.devices[device.0 as usize];
        let held_bytes = self.memory.committed_bytes(device);
        let free_bytes = state.memory.map_or(0, |info| info.free_bytes);
        let room_bytes = free_bytes
            .saturating_sub(self.workspaces.headroom_bytes)
            .min(self.limit_bytes(device).map_or(u64::MAX, |cap| cap.saturating_sub(held_bytes)));
        let idle_bytes = held_bytes.saturating_sub(state.allocated_bytes);
        let most_bytes = room_bytes.saturating_add(idle_bytes).min(self.workspaces.largest_bytes);
        if offer_bytes > most_bytes {
            let (offer, most) = (Bytes(offer_bytes), Bytes(most_bytes));
            self.report(Rule::Workspace, format!("{offer} was offered where {most} is the most"));
        }
    }
}
