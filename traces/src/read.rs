//! The reader's entry points.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::ops::ControlFlow;
use std::path::Path;

use crate::input::{self, Syntax};
use crate::limits::Progress;
use crate::tree::Builder;
use crate::{FileKind, ReadError, Snapshot, json, pickle, rmm};

/// Reads the snapshot at `path`, as [`read`] does.
pub fn read_path(path: impl AsRef<Path>, progress: impl FnMut(u64)) -> Result<Snapshot, ReadError> {
    if path.as_ref().is_dir() {
        return Err(FileKind::Directory.into());
    }
    read(File::open(path)?, progress)
}

/// Reads a snapshot: a pickle, JSON, a `trace_plot` page or an RMM log, plain or under gzip, xz or zstd.
///
/// The input is read once from start to end, so it may be a pipe, and needs no buffering.
/// `progress` is called after each read with the number of input bytes consumed so far.
pub fn read(input: impl Read, progress: impl FnMut(u64)) -> Result<Snapshot, ReadError> {
    let counts = Progress::default();
    let (syntax, mut content) = input::open(input, progress, &counts)?;
    let mut builder = Builder::new(&counts);
    match syntax {
        Syntax::Pickle => {
            let root = pickle::parse(&mut content, &mut builder)?;
            let snapshot = builder.finish(root, FileKind::OtherPickle)?;
            input::drain(content)?;
            Ok(snapshot)
        }
        Syntax::RmmLog => rmm::parse(content, &counts),
        Syntax::Json => {
            let root = json::parse(&mut content, &mut builder)?;
            builder.finish(root, FileKind::OtherJson)
        }
    }
}

/// Gives each line of a log to `each`, until that breaks. The text may be UTF-8 or UTF-16, and
/// compressed as for [`read`].
///
/// Bytes that are not valid are replaced, and a line of over 16 MiB comes in parts.
pub fn read_lines(
    input: impl Read,
    mut each: impl FnMut(&str) -> ControlFlow<()>,
) -> Result<(), ReadError> {
    const LONGEST_LINE_BYTES: u64 = 16 << 20;
    let counts = Progress::default();
    let mut text = BufReader::new(input::open_text(input, &counts)?);
    let mut line = Vec::new();
    while text.by_ref().take(LONGEST_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
        counts.count_record();
        if each(String::from_utf8_lossy(&line).trim_end_matches(['\r', '\n'])).is_break() {
            break;
        }
        line.clear();
    }
    Ok(())
}
