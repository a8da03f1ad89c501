//! What a caller knows better than the snapshot.

use vramsim_core::{Settings, TorchVersion};

/// What to use in place of what the snapshot records or shows.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The allocator's settings.
    pub settings: Option<Settings>,
    /// The memory that the device has for the allocator.
    pub capacity_bytes: Option<u64>,
    /// PyTorch's per-process fraction, as a size.
    pub limit_bytes: Option<u64>,
    /// The release whose rules apply.
    pub torch_version: Option<TorchVersion>,
}
