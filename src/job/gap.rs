//! What a recording lacks of its job. With any of these, no command answers with a plain yes.

use derive_more::Display;

use crate::caveat::missing_ranks;

/// Why the recorded requests are not all that the job asks for. Each displays as a reason.
#[derive(Clone, Debug, Display, PartialEq, Eq)]
pub(crate) enum Gap {
    #[display("{_0} was left out")]
    Rank(String),
    #[display("{}", missing_ranks(_0))]
    Ranks(Vec<[u64; 2]>),
    #[display("the history lacks the start of the job")]
    Start,
    #[display("the job caught an OOM, and may have skipped work")]
    SkippedWork,
    #[display("it was simulated from a part of the job")]
    Source,
    #[display("the message's failure is not in it")]
    Failure,
    #[display("it ends in an OOM")]
    End,
    #[display("the job was stopped by SIGTERM")]
    Stopped,
    #[display("it was written before the job ended")]
    Unfinished,
}

impl Gap {
    /// Whether the recording only ends early, so that its requests are just as the job makes them.
    pub fn is_at_end(&self) -> bool {
        matches!(self, Self::End | Self::Stopped | Self::Unfinished)
    }

    /// The gap to name, unless there is none but the end.
    pub fn before_end<'a>(gaps: impl IntoIterator<Item = &'a Self>) -> Option<&'a Self> {
        gaps.into_iter().find(|gap| !gap.is_at_end())
    }
}
