//! Finds out-of-memory messages in a log, however it was wrapped, coloured, prefixed or escaped.
//!
//! Each rank's lines lose their prefixes and are joined with every blank squeezed out, so a line
//! break may fall anywhere, even inside a number.

mod clean;
mod forms;
mod ours;
mod sizes;

use std::collections::{BTreeMap, VecDeque};
use std::io::Read;

use serde::Serialize;
use vramsim_traces::ReadError;

use super::Oom;

/// Only the lines near these phrases are parsed, so none may be common in training logs. Every
/// message has several of them, in case a line break splits one.
const TRIGGERS: [&str; 13] = [
    "out of m",
    "of memory",
    "ofmemory",
    "of_memory",
    "to allocate",
    "allocation",
    "alloc_failed",
    "with oom",
    "on device",
    "cpuallocator",
    "total capac",
    "by pytorch",
    "memory in use",
];
const LINES_BEFORE: usize = 4;
const LINES_AFTER: usize = 24;
/// How much joined text is held before the messages in it are taken out.
const BATCH_BYTES: usize = 1 << 20;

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
    /// The driver or a library such as cuBLAS, in a call that bypasses PyTorch's allocator.
    Library,
    /// Apple's Metal back end.
    Metal,
    /// The allocator of main memory.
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
        scanner.take_messages();
        let (mut messages, source) = (scanner.messages, Some(name.into()));
        messages.sort_by_key(|message| message.line);
        messages.iter_mut().for_each(|message| message.source.clone_from(&source));
        Ok(Self { messages })
    }

    /// Whether the text has no out-of-memory message.
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }
}

/// One rank's squeezed text.
#[derive(Default)]
struct Joined {
    text: String,
    /// Where in `text` each line begins, its number, and the rank that it names.
    lines: Vec<(usize, usize, Option<u32>)>,
}

#[derive(Default)]
struct Scanner {
    line: usize,
    before: VecDeque<String>,
    lines_to_keep: usize,
    /// A line that names no rank belongs to this one, as when a terminal wrapped a long line.
    last_rank: Option<u32>,
    ranks: BTreeMap<Option<u32>, Joined>,
    messages: Vec<Oom>,
}

impl Scanner {
    fn push(&mut self, line: &str) {
        self.line += 1;
        let lower = line.to_ascii_lowercase();
        let is_cut = lower.trim_end().ends_with("out of");
        if is_cut || TRIGGERS.iter().any(|trigger| lower.contains(trigger)) {
            while let Some(earlier) = self.before.pop_front() {
                self.keep(self.line - self.before.len() - 1, &earlier);
            }
            self.lines_to_keep = LINES_AFTER;
        }
        if self.lines_to_keep == 0 {
            self.before.drain(..(self.before.len() + 1).saturating_sub(LINES_BEFORE));
            return self.before.push_back(lower);
        }
        self.keep(self.line, &lower);
        self.lines_to_keep -= 1;
        if self.lines_to_keep == 0 {
            self.take_messages();
        }
    }

    fn keep(&mut self, number: usize, line: &str) {
        let mut rank = None;
        for part in clean::unescaped(line).split(['\n', '\r']) {
            let (prefix, body) = clean::split_prefix(part);
            rank = clean::rank(prefix).or(rank);
            self.last_rank = rank.or(self.last_rank);
            let joined = self.ranks.entry(self.last_rank).or_default();
            joined.lines.push((joined.text.len(), number, rank));
            joined.text.extend(clean::squeezed(body));
            if joined.text.len() > BATCH_BYTES {
                joined.take_messages(forms::LONGEST_BYTES, &mut self.messages);
            }
        }
    }

    fn take_messages(&mut self) {
        for mut joined in std::mem::take(&mut self.ranks).into_values() {
            joined.take_messages(0, &mut self.messages);
        }
    }
}

impl Joined {
    /// Leaves the messages that begin in the last `tail_bytes`, which may not have ended yet.
    fn take_messages(&mut self, tail_bytes: usize, messages: &mut Vec<Oom>) {
        let mut done = self.text.len().saturating_sub(tail_bytes);
        for (span, message) in forms::find(&self.text) {
            if span.start < done {
                done = done.max(span.end);
                let passed = self.lines.partition_point(|&(start, ..)| start <= span.start);
                let (_, line, rank) = self.lines[passed.saturating_sub(1)];
                messages.push(Oom { line: Some(line), rank, ..message });
            }
        }
        self.text.drain(..done);
        self.lines.drain(..self.lines.partition_point(|line| line.0 <= done).saturating_sub(1));
        self.lines.iter_mut().for_each(|line| line.0 = line.0.saturating_sub(done));
    }
}
