//! Why a file could not be read.

use std::io;

const WANTED: &str = "a PyTorch memory snapshot, as torch.cuda.memory._dump_snapshot() writes it";

/// Why a file could not be read as a snapshot. Messages leave the file's name to the caller.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// The operating system could not open or read the input.
    #[error("cannot read it: {0}")]
    Io(io::Error),
    /// The input is something else.
    #[error("this is {0}; wanted {WANTED}{hint}", hint = .0.hint())]
    NotASnapshot(FileKind),
    /// The input ends early.
    #[error(
        "this {format} is cut off: it ends early, as when a copy or the job that wrote it was \
         interrupted; wanted the whole of {WANTED}"
    )]
    CutOff {
        /// The format of the part that ends early, such as `pickle` or `gzip file`.
        format: &'static str,
    },
    /// The input breaks the rules of its format.
    #[error("this {format} is damaged: {problem}; wanted {WANTED}")]
    Damaged {
        /// The format whose rules are broken.
        format: &'static str,
        /// What is wrong.
        problem: String,
    },
    /// A row of a log cannot be read.
    #[error("line {line} of this {format} cannot be read: {problem}")]
    BadRow {
        /// The kind of log.
        format: &'static str,
        /// The row's line, from 1.
        line: u64,
        /// What is wrong with it.
        problem: String,
    },
    /// A field of the snapshot is missing or of the wrong type.
    #[error("this is not a valid memory snapshot: {place} {problem}")]
    Invalid {
        /// The field, as in `device_traces[0][17].size`.
        place: String,
        /// What is wrong with it.
        problem: String,
    },
    /// The input is larger or deeper, in some respect, than any real snapshot.
    #[error("this file is past a limit: it has more than {limit} {what}; wanted {WANTED}")]
    PastLimit {
        /// What was counted.
        what: &'static str,
        /// How many are allowed.
        limit: u64,
    },
}

/// Lets the error cross the decoders that lie between the file and the parser.
impl From<ReadError> for io::Error {
    fn from(error: ReadError) -> Self {
        Self::other(error)
    }
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Io)
    }
}

/// What an input is, when it is not a snapshot.
#[derive(Clone, Debug, derive_more::Display, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// Nothing, or only blanks.
    #[display("an empty file")]
    Empty,
    /// A directory.
    #[display("a directory")]
    Directory,
    /// Model weights, in the named format.
    #[display("a model checkpoint ({_0})")]
    Checkpoint(&'static str),
    /// A trace in the Chrome format, as `torch.profiler` writes it.
    #[display("a profiler trace (Chrome trace JSON)")]
    ProfilerTrace,
    /// The small text that stands for a file that Git LFS has not fetched.
    #[display("a Git LFS pointer")]
    GitLfsPointer,
    /// A web page with no snapshot in it.
    #[display("an HTML page with no snapshot embedded in it")]
    WebPage,
    /// A log or other text.
    #[display("a log or other text")]
    Text,
    /// An archive or compressed file in the named format, which is not unpacked.
    #[display("a {_0} archive")]
    Archive(&'static str),
    /// A pickle that would import the named object.
    #[display("a pickle that imports {_0}")]
    ImportingPickle(String),
    /// A pickle of a protocol other than 2 to 5.
    #[display("a pickle of an unsupported protocol")]
    UnsupportedPickle,
    /// A pickle of the described data.
    #[display("a pickle of {_0}")]
    OtherPickle(String),
    /// JSON that holds the described data.
    #[display("JSON that holds {_0}")]
    OtherJson(String),
    /// Binary data in no known format.
    #[display("binary data in an unknown format")]
    Binary,
}

impl FileKind {
    fn hint(&self) -> &'static str {
        match self {
            Self::Directory => ". Name a snapshot file inside it",
            Self::Checkpoint(_) | Self::ProfilerTrace => {
                ". Call torch.cuda.memory._record_memory_history() at the start of the job, and \
                 _dump_snapshot(\"run.pickle\") at its end"
            }
            Self::GitLfsPointer => ". Fetch the real file with `git lfs pull`",
            Self::WebPage => ". If you saved a page that links to the file, download the raw file",
            Self::Archive(_) => ". Unpack it first",
            Self::ImportingPickle(_) => ", which imports nothing. Nothing was imported or run",
            Self::UnsupportedPickle => ", in protocol 2 to 5",
            _ => "",
        }
    }
}

impl From<FileKind> for ReadError {
    fn from(kind: FileKind) -> Self {
        Self::NotASnapshot(kind)
    }
}

/// Text from a file, made short and safe to print on a terminal.
pub(crate) fn excerpt(text: &str) -> String {
    let mut characters = text.chars();
    let mut short: String = characters.by_ref().take(60).flat_map(char::escape_debug).collect();
    if characters.next().is_some() {
        short.push_str("...");
    }
    short
}
