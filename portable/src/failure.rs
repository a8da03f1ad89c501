//! What a check found.

use std::fmt::{self, Display, Formatter};
use std::panic::Location;

use crate::check::SEED_VARIABLE;

/// The first seed under which a function failed. Its `Debug` form is the message, for `#[test]`.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// The seed; `None` if nothing could be run.
    pub seed: Option<u64>,
    /// The allocator's settings in that run.
    pub settings: String,
    /// What went wrong.
    pub cause: Cause,
}

/// One read or write of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Operation {
    /// The call that queued it.
    pub location: &'static Location<'static>,
    /// The call that allocated the buffer.
    pub allocated_at: &'static Location<'static>,
    /// Its stream, counted from 1 in the order of creation.
    pub stream: usize,
    /// Whether it writes.
    pub is_write: bool,
}

/// What went wrong in one run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// Two streams use one buffer, one of them writes, and neither waits for the other.
    MissingWait(Operation, Operation),
    /// A buffer was dropped under another stream's use of it. The second use is of a later buffer
    /// that got the memory, if there was one.
    MissingRecordStream(Operation, Option<Operation>),
    /// A kernel was given a buffer that had been dropped. The second use is of a later buffer that
    /// got the memory, if there was one.
    UseAfterFree(Operation, Option<Operation>),
    /// The function returned this error, or the check could not be set up.
    Error(String),
    /// The function panicked with this message.
    Panic(String),
}

impl Display for Operation {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { location, allocated_at, stream, is_write } = self;
        let verb = if *is_write { "writes" } else { "reads" };
        write!(f, "{location}: stream {stream} {verb} the buffer from {allocated_at}")
    }
}

impl Display for Cause {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (problem, first, second, remedy) = match *self {
            Self::MissingWait(first, second) => (
                "a wait between two streams is missing",
                first,
                Some(second),
                format!("Make stream {} wait for stream {}.", second.stream, first.stream),
            ),
            Self::MissingRecordStream(first, second) => (
                "a buffer was dropped while another stream could still use it",
                first,
                second,
                format!("Call record_stream with stream {} before the drop.", first.stream),
            ),
            Self::UseAfterFree(first, second) => (
                "a buffer was used after it was dropped",
                first,
                second,
                "Keep the buffer until the launch.".to_owned(),
            ),
            Self::Error(ref message) => return f.write_str(message),
            Self::Panic(ref message) => return write!(f, "it panicked: {message}"),
        };
        writeln!(f, "{problem}\n  {first}")?;
        match second {
            Some(second) => write!(f, "  {second}, in the same memory\n{remedy}"),
            None => write!(f, "  The next buffer could get the same memory.\n{remedy}"),
        }
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { seed: Some(seed), settings, cause } = self else { return self.cause.fmt(f) };
        write!(f, "seed {seed} ({settings}): {cause}\nRun it again with {SEED_VARIABLE}={seed}.")
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl std::error::Error for Failure {}
