//! One process's squeezed text, with where each line and each traceback begins.

use std::ops::Range;

use super::clean::{self, Role};
use crate::oom::squeezed::squeezed;

/// How much of the text before a message is searched for its traceback and its details.
pub(super) const LOOK_BACK_BYTES: usize = 32 << 10;
/// How far into an exception's text a message can begin.
const EXCEPTION_BYTES: usize = 1500;
/// How far a wrapped line can have begun before the part that has the message.
const WRAPPED_BYTES: usize = 300;

pub(super) struct Line {
    start: usize,
    pub number: usize,
    pub rank: Option<u32>,
    /// What a logger put before it, squeezed.
    pub prefix: String,
    /// How far before its start the traceback that it belongs to begins.
    context_bytes: usize,
    is_frame: bool,
    /// Whether it is the code that a frame quotes.
    is_source: bool,
}

#[derive(Default)]
pub(super) struct Lines {
    pub text: String,
    lines: Vec<Line>,
    /// The length so far of the traceback that the next line may continue.
    traceback_bytes: Option<usize>,
    /// The length so far of the exception that ended it.
    exception_bytes: Option<usize>,
    /// The indent of the frame whose code the next line may be.
    frame_indent: Option<usize>,
}

impl Lines {
    pub fn push(&mut self, number: usize, rank: Option<u32>, prefix: &str, body: &str) {
        let (role, has_ended) = (clean::role(body), self.exception_bytes.is_some());
        match role {
            Role::Frame if !has_ended && self.traceback_bytes.is_some() => {}
            Role::Header | Role::Frame => {
                (self.traceback_bytes, self.exception_bytes) = (Some(0), None)
            }
            Role::Exception if !has_ended => self.exception_bytes = Some(0),
            Role::Exception => (self.traceback_bytes, self.exception_bytes) = (None, Some(0)),
            Role::Other if self.exception_bytes > Some(EXCEPTION_BYTES) => {
                (self.traceback_bytes, self.exception_bytes) = (None, None)
            }
            Role::Other => {}
        }
        let alone_bytes = self.exception_bytes.unwrap_or(WRAPPED_BYTES).min(WRAPPED_BYTES);
        let context_bytes = self.traceback_bytes.unwrap_or(alone_bytes).min(LOOK_BACK_BYTES);
        let start = self.text.len();
        self.text.extend(squeezed(body));
        let length = self.text.len() - start;
        if length > 0 {
            let prefix = squeezed(prefix).collect();
            let (is_frame, code) = (matches!(role, Role::Frame), body.trim_start());
            let indent = body.len() - code.len();
            let is_source = self.frame_indent.is_some_and(|outer| indent > outer)
                && matches!(clean::role(code), Role::Other);
            if !is_source {
                self.frame_indent = is_frame.then_some(indent);
            }
            self.lines.push(Line {
                start,
                number,
                rank,
                prefix,
                context_bytes,
                is_frame,
                is_source,
            });
        }
        for bytes in self.traceback_bytes.iter_mut().chain(&mut self.exception_bytes) {
            *bytes += length;
        }
    }

    fn index_at(&self, offset: usize) -> usize {
        self.lines.partition_point(|line| line.start <= offset).saturating_sub(1)
    }

    /// The line that has this byte of the text, and where its traceback begins.
    pub fn line_at(&self, offset: usize) -> (&Line, usize) {
        let line = &self.lines[self.index_at(offset)];
        (line, line.start.saturating_sub(line.context_bytes))
    }

    /// Where each frame in this part of the text begins, innermost first.
    pub fn frames(&self, part: Range<usize>) -> impl Iterator<Item = usize> {
        let lines = self.lines[self.index_at(part.start)..=self.index_at(part.end)].iter().rev();
        lines.filter(move |line| line.is_frame && line.start >= part.start).map(|line| line.start)
    }

    /// Whether this byte of the text is in the code that a traceback quotes.
    pub fn is_source(&self, offset: usize) -> bool {
        self.lines[self.index_at(offset)].is_source
    }

    pub fn end_of_line(&self, offset: usize) -> usize {
        self.start_of(self.index_at(offset) + 1)
    }

    /// Whether this part of the text is all of one line.
    pub fn is_line(&self, part: Range<usize>) -> bool {
        let index = self.index_at(part.start);
        part == (self.start_of(index)..self.start_of(index + 1))
    }

    fn start_of(&self, index: usize) -> usize {
        self.lines.get(index).map_or(self.text.len(), |line| line.start)
    }

    /// Where the number that ends a message really ends. Digits on the next line are part of it
    /// only if that line has nothing else, as when a terminal wrapped it.
    pub fn end_of_last_number(&self, digits: Range<usize>) -> usize {
        let next = self.index_at(digits.start) + 1;
        let has_unit = self.text[..digits.end].ends_with(char::is_alphabetic);
        if has_unit || self.start_of(next + 1) <= digits.end + 1 {
            digits.end
        } else {
            digits.end.min(self.start_of(next))
        }
    }

    /// Forgets the first `count` bytes.
    pub fn forget(&mut self, count: usize) {
        self.text.drain(..count);
        self.lines.drain(..self.index_at(count));
        self.lines.iter_mut().for_each(|line| line.start = line.start.saturating_sub(count));
    }
}
