//! Takes the failures out of one process's text, each with what its traceback adds.

use std::collections::HashMap;
use std::ops::Range;

use super::lines::{LOOK_BACK_BYTES, Lines};
use super::{forms, others};
use crate::oom::known::{Resource, Traceback};
use crate::oom::{Form, Oom};

/// A log is read no further than this many errors, and no more warnings than this are kept.
pub(super) const MOST_MESSAGES: usize = 10_000;
/// How far the text of an exception can begin after its name.
const AFTER_NAME_BYTES: usize = 16;

/// The messages that have been taken from a log.
#[derive(Default)]
pub(super) struct Found {
    pub errors: Vec<Oom>,
    pub warnings: Vec<Oom>,
    pub settings: others::Settings,
}

#[derive(Default)]
pub(super) struct Process {
    pub lines: Lines,
    /// Every message that begins before this has been taken.
    taken: usize,
}

impl Process {
    /// Leaves the messages that begin in the last `tail_bytes`, which may not have ended yet.
    pub fn take_failures(&mut self, tail_bytes: usize, failures: &mut Found) {
        let most = failures.errors.len() + MOST_MESSAGES;
        failures.settings.read(&self.lines);
        let (text, found) = (&self.lines.text, self.find());
        let mut done = text.len().saturating_sub(tail_bytes).max(self.taken);
        let ends: Vec<_> =
            found.iter().skip(1).map(|(span, _)| span.start).chain([text.len()]).collect();
        // Where the last message of each kind ended. What comes before that is not about the next.
        let mut previous = HashMap::new();
        for ((span, listed), end) in found.into_iter().zip(ends) {
            if span.start >= done || failures.errors.len() > most {
                break;
            }
            done = done.max(span.end);
            let own = span.start..end.min(span.start + forms::LONGEST_BYTES);
            let oom = listed.unwrap_or_else(|form| forms::read(form, &text[own.clone()]));
            let floor = previous.insert(oom.known.kind(), span.end).unwrap_or(0);
            let floor = floor.max(span.start.saturating_sub(LOOK_BACK_BYTES)).min(span.start);
            if oom.form != Form::Warning {
                failures.errors.push(self.with_context(oom, floor, own));
            } else if failures.warnings.len() <= MOST_MESSAGES {
                failures.warnings.push(self.with_context(oom, floor, own));
            }
        }
        let forgotten = done.saturating_sub(LOOK_BACK_BYTES);
        self.lines.forget(forgotten);
        self.taken = done - forgotten;
    }

    /// In order, each message of the table, and the form of each of PyTorch's allocator.
    fn find(&self) -> Vec<(Range<usize>, Result<Oom, Form>)> {
        let listed = others::find(&self.lines, self.taken);
        let mut own = forms::openings(&self.lines.text, self.taken);
        // The table has the messages that only begin as the allocator's do.
        own.retain(|(span, _)| {
            let next = listed.get(listed.partition_point(|(other, _)| other.start < span.start));
            let is_name = self.lines.text[span.clone()].ends_with("error:");
            let end = span.end + if is_name { AFTER_NAME_BYTES } else { 0 };
            let has_size = self.lines.text[span.clone()].ends_with("triedtoallocate");
            next.is_none_or(|(other, _)| other.start >= end)
                && (has_size || !self.lines.is_source(span.start))
        });
        let own = own.into_iter().map(|(span, form)| (span, Err(form)));
        let mut all: Vec<_> =
            own.chain(listed.into_iter().map(|(span, oom)| (span, Ok(oom)))).collect();
        all.sort_by_key(|(span, _)| span.start);
        all
    }

    fn with_context(&self, mut oom: Oom, floor: usize, own: Range<usize>) -> Oom {
        let (line, traceback_start) = self.lines.line_at(own.start);
        let text = &self.lines.text;
        let rest = text[own.clone()].split("traceback(most").next().unwrap_or_default();
        match (oom.form, oom.known.is_whole()) {
            (Form::Host, false) => oom.known.resource = Resource::MainMemory,
            (Form::Warning, _) | (Form::Metal, false) => {}
            _ => {
                let before = traceback_start.max(floor)..own.start;
                let frames = self.lines.frames(before.clone());
                let traceback = Traceback {
                    frames: frames.map(|at| at - before.start + line.prefix.len() + 1).collect(),
                    text: format!("{};{}{rest}", line.prefix, &text[before]),
                };
                oom.known.read_context(&traceback, &oom.figures);
            }
        }
        let near = own.start..text.len().min(own.start + forms::LONGEST_BYTES);
        others::add_details(&mut oom, &self.lines, floor..own.start, near);
        Oom { line: Some(line.number), rank: line.rank, ..oom }
    }
}
