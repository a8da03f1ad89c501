//! Which allocator a recording or a message is from.

use serde::Serialize;
use vramsim_core::{Backend, Settings};
use vramsim_traces::Snapshot;

/// The allocator that a job ran on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum AllocatorKind {
    /// PyTorch's own.
    #[default]
    Pytorch,
    /// vramsim's, following PyTorch's rules.
    VramsimNative,
    /// vramsim's `compact` back end.
    Compact,
    /// `compact` in guard mode.
    Guard,
}

impl AllocatorKind {
    pub(crate) fn of(snapshot: &Snapshot, settings: &Settings) -> Self {
        match settings.backend() {
            Backend::Compact if settings.guards_blocks() => Self::Guard,
            Backend::Compact => Self::Compact,
            _ if vramsim_replay::installed_conf(snapshot).is_some() => Self::VramsimNative,
            _ => Self::Pytorch,
        }
    }

    pub(crate) fn is_compact(self) -> bool {
        matches!(self, Self::Compact | Self::Guard)
    }

    /// The environment variable that its settings go in.
    pub(crate) fn variable(self) -> &'static str {
        match self {
            // This name works in every release, and wins over `PYTORCH_ALLOC_CONF`.
            Self::Pytorch => "PYTORCH_CUDA_ALLOC_CONF",
            _ => "VRAMSIM_ALLOC_CONF",
        }
    }
}
