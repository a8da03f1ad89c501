//! What a recording lacks of its job. With any of these, no command answers with a plain yes.

use derive_more::Display;

/// Why the recorded requests are not all that the job asks for. Each displays as a reason.
#[derive(Clone, Debug, Display, PartialEq, Eq)]
pub(crate) enum Gap {
    #[display("{_0} was left out")]
    Rank(String),
    #[display("the history lacks the start of the job")]
    Start,
    #[display("the job caught an OOM, and may have skipped work")]
    SkippedWork,
    #[display("it was simulated from a part of the job")]
    Source,
    /// The one gap that leaves the recorded requests just as the job would make them.
    #[display("it ends in an OOM")]
    End,
}

impl Gap {
    /// The gap to name, unless there is none but the end.
    pub fn before_end<'a>(gaps: impl IntoIterator<Item = &'a Self>) -> Option<&'a Self> {
        gaps.into_iter().find(|&gap| *gap != Self::End)
    }
}
