//! Finds out-of-memory messages in a log, however it was wrapped, coloured, prefixed or escaped.
//!
//! Each process's lines lose their prefixes and are joined with every blank squeezed out, so a line
//! break may fall anywhere, even inside a number.

mod clean;
mod failures;
mod forms;
mod lines;
mod others;
mod ours;

use std::collections::{BTreeMap, VecDeque};
use std::io::Read;
use std::ops::ControlFlow;

use failures::{Found, MOST_MESSAGES, Process};
use serde::Serialize;
use vramsim_traces::ReadError;

use super::Oom;
use crate::caveat::Caveat;

/// How much text is held before the messages in it are taken out.
const BATCH_BYTES: usize = 1 << 20;
/// A batch grows with the number of processes, up to this many, since each one's end is read twice.
const MOST_PROCESSES: usize = 1024;
/// How many lines of progress show that a job went on. A job that dies prints a few in its summary.
const PROGRESS_LINES: usize = 10;

/// What reported a failure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Form {
    /// An `oom` event in a snapshot.
    #[default]
    Snapshot,
    /// The error of PyTorch's own allocator, or of vramsim's in its place.
    Native,
    /// The error of its `cudaMallocAsync` back end.
    Async,
    /// A warning that the driver refused memory, after which PyTorch flushes and tries again.
    Warning,
    /// The driver, a library such as cuBLAS or NCCL, a serving engine or another framework.
    Library,
    /// Apple's Metal back end.
    Metal,
    /// An allocator of main memory, or the system.
    Host,
}

/// The out-of-memory messages of one log or pasted text.
#[derive(Clone, Debug, Default)]
pub struct Log {
    /// Their causes are not yet judged.
    pub(crate) messages: Vec<Oom>,
}

impl Log {
    /// Reads text in UTF-8 or UTF-16, plain or compressed. `name` is for the answer.
    pub fn read(name: impl Into<String>, input: impl Read) -> Result<Self, ReadError> {
        let mut scanner = Scanner::default();
        vramsim_traces::read_lines(input, |line| scanner.push(line))?;
        scanner.take_failures(0);
        let Found { mut errors, mut warnings, settings } = scanner.found;
        let [last_error, last_warning] = [&mut errors, &mut warnings].map(|messages| {
            messages.sort_by_key(|message| message.line);
            let is_cut = messages.len() > MOST_MESSAGES;
            messages.truncate(MOST_MESSAGES);
            messages.last().and_then(|message| message.line).filter(|_| is_cut)
        });
        let cuts = [
            last_error.map(|line| Caveat::TooManyMessages { most: MOST_MESSAGES, line }),
            last_warning.map(|line| Caveat::TooManyWarnings { most: MOST_MESSAGES, line }),
        ];
        let (mut messages, source) = (errors, Some(name.into()));
        messages.append(&mut warnings);
        messages.sort_by_key(|message| message.line);
        let still_working = scanner.progress.get(PROGRESS_LINES - 1).copied();
        for index in (0..messages.len()).rev() {
            // A logger often prints an error once alone, and then again with its traceback.
            if let [message, next, ..] = &mut messages[index..]
                && (message.form, message.figures) == (next.form, next.figures)
                && (next.known.has_context() && !message.known.has_context())
                && next.known.kinds.starts_with(&message.known.kinds)
                && message.known.is_whole() == next.known.is_whole()
            {
                message.known = next.known.clone();
            }
            let message = &mut messages[index];
            settings.add_to(&mut message.known);
            message.source.clone_from(&source);
            message.notes.extend(cuts.iter().flatten().cloned());
            message.has_progress_after = message.line < still_working;
        }
        Ok(Self { messages })
    }

    /// Whether the text has no out-of-memory message.
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }
}

/// The processes of one host or container, by rank.
#[derive(Default)]
struct Origin {
    /// A line that names no rank belongs to this one, as when a terminal wrapped a long line.
    last_rank: Option<u32>,
    /// Each with whether it has printed during this batch.
    ranks: BTreeMap<Option<u32>, (Process, bool)>,
}

#[derive(Default)]
struct Scanner {
    line: usize,
    previous: String,
    last_origin: String,
    origins: BTreeMap<String, Origin>,
    batch_bytes: usize,
    processes: usize,
    /// The last lines that showed progress, latest first.
    progress: VecDeque<usize>,
    found: Found,
}

impl Scanner {
    fn push(&mut self, line: &str) -> ControlFlow<()> {
        self.line += 1;
        // A log that was truncated while its writer had it open begins with NULs.
        let lower = line.trim_start_matches('\0').to_ascii_lowercase();
        let mut rank = None;
        for part in clean::unescaped(&lower).split(['\n', '\r']) {
            if clean::shows_progress(part) {
                self.progress.truncate(PROGRESS_LINES - 1);
                self.progress.push_front(self.line);
            }
            // No more warnings are kept, so a flood of them need not be parsed.
            if self.found.warnings.len() > MOST_MESSAGES && clean::is_alike(part, &self.previous) {
                continue;
            }
            rank = self.keep(part, rank);
            let processes = self.processes.min(MOST_PROCESSES);
            if self.batch_bytes > BATCH_BYTES + processes * forms::LONGEST_BYTES {
                self.take_failures(forms::LONGEST_BYTES);
            }
            if self.found.errors.len() > MOST_MESSAGES {
                return ControlFlow::Break(());
            }
        }
        ControlFlow::Continue(())
    }

    /// Adds a line to its process's text. Returns the rank that it names, or else `rank`.
    fn keep(&mut self, line: &str, rank: Option<u32>) -> Option<u32> {
        let known = clean::known_prefix(line);
        let end = clean::whole_prefix(line, known, &self.previous);
        line.clone_into(&mut self.previous);
        if let Some(origin) = clean::origin(&line[..known]) {
            origin.clone_into(&mut self.last_origin);
        }
        let rank = clean::rank(&line[..known]).or(rank);
        let origin = self.origins.entry(self.last_origin.clone()).or_default();
        origin.last_rank = rank.or(origin.last_rank);
        let (process, has_printed) = origin.ranks.entry(origin.last_rank).or_default();
        *has_printed = true;
        process.lines.push(self.line, rank, &line[..end], &line[end..]);
        self.batch_bytes += line.len();
        rank
    }

    /// Leaves the last `tail_bytes` of each process that still prints, and forgets the others.
    fn take_failures(&mut self, tail_bytes: usize) {
        for origin in self.origins.values_mut() {
            origin.ranks.retain(|_, (process, has_printed)| {
                process.take_failures(if *has_printed { tail_bytes } else { 0 }, &mut self.found);
                std::mem::take(has_printed)
            });
        }
        self.origins.retain(|_, origin| !origin.ranks.is_empty());
        self.processes = self.origins.values().map(|origin| origin.ranks.len()).sum();
        self.batch_bytes = 0;
    }
}
