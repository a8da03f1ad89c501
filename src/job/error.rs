//! The errors of every answer.

use vramsim_replay::ReplayError;
use vramsim_traces::ReadError;

use super::Place;
use crate::text::counted;

/// Why a job cannot be answered for.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum JobError {
    /// The input of this name cannot be read.
    #[error("{0}: {1}")]
    Input(String, ReadError),
    /// A device's recording contradicts itself.
    #[error("{place}: {cause}")]
    Unreadable {
        /// Which one.
        place: Box<Place>,
        /// What is wrong with it.
        cause: ReplayError,
    },
    /// The snapshot has no recorded requests to run.
    #[error(
        "there is no history to run; run the job inside `with vramsim.record(\"run.pickle\"):`, or \
         call torch.cuda.memory._record_memory_history() before it allocates"
    )]
    NoHistory,
    /// The history, which has this many events, shows nothing of the job's work.
    #[error(
        "the history has only {}, and is too short to predict from; record a whole step or more \
         inside `with vramsim.record(\"run.pickle\"):`",
        counted(*.0, "event")
    )]
    TooShort(usize),
    /// The question cannot be asked of this job, for the reason given.
    #[error("{0}")]
    BadQuestion(String),
    /// The simulation itself failed.
    #[error("the simulation failed")]
    Simulation(#[from] vramsim_core::Error),
}

pub(crate) fn refuse<T>(reason: impl Into<String>) -> Result<T, JobError> {
    Err(JobError::BadQuestion(reason.into()))
}
