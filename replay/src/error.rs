//! Why a snapshot cannot be replayed at all.

use vramsim_core::SettingsError;
use vramsim_traces::Inconsistency;

/// Why a snapshot cannot be replayed at all. A divergence is a result, not one of these.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The file contradicts itself, so no allocator can have produced it.
    #[error("the snapshot is inconsistent: {0}")]
    Inconsistent(String),
    /// The settings that the file records cannot be read.
    #[error("the settings that the snapshot records are not valid: {0}")]
    RecordedSettings(SettingsError),
    /// The allocator refused the settings or the recorded state.
    #[error(transparent)]
    Allocator(#[from] vramsim_core::Error),
}

impl From<Inconsistency> for ReplayError {
    fn from(inconsistency: Inconsistency) -> Self {
        Self::Inconsistent(inconsistency.problem)
    }
}
