//! One failed request, from a message, a snapshot or both.

use serde::Serialize;

use super::cause::{Cause, Figures};
use super::log::{Form, Message};
use super::run::{Breakdown, Moment};
use super::wording;
use crate::job::{AllocatorKind, Size};
use crate::sites::Site;

/// A request that failed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Oom {
    /// Why it failed.
    pub cause: Cause,
    /// What else played a part.
    pub also: Vec<Cause>,
    /// The cause and its evidence, in words.
    pub verdict: String,
    /// What the cause suggests doing. None of it has been tried.
    pub advice: Vec<String>,
    /// The numbers.
    #[serde(flatten)]
    pub figures: Figures,
    /// The least and most that the limit can have been, if `limit` is only an estimate.
    pub limit_range: Option<[u64; 2]>,
    /// How much more room the request needed, if that is known.
    pub short_by: Option<u64>,
    /// What reported it.
    pub form: Form,
    /// The allocator that refused it.
    pub allocator: AllocatorKind,
    /// The log that it is in, or the rank's snapshot if the job has several.
    pub source: Option<String>,
    /// The line of a log, from 1.
    pub line: Option<usize>,
    /// The rank that a log or a recording names.
    pub rank: Option<u32>,
    /// The device.
    pub device: Option<u32>,
    /// The event of a snapshot, from 0.
    pub event: Option<usize>,
    /// Whether the program went on allocating, which only a snapshot shows.
    pub survived: Option<bool>,
    /// Whether a library asked for less until it got a workspace, which does no harm.
    pub workspace_search: bool,
    /// Where the request was made.
    pub site: Option<Site>,
    /// The allocator's state after it.
    pub moment: Option<Moment>,
    /// Where the reserved memory was, by the message of vramsim's allocator.
    pub breakdown: Option<Breakdown>,
    /// The largest free block that could serve the request's stream, by that message.
    pub largest_free: Option<u64>,
    /// What is odd about the numbers.
    pub notes: Vec<String>,
    #[serde(skip)]
    pub(super) predates_expandable: bool,
    /// Whether the recording notes the size, so that a message's rounded one adds nothing.
    #[serde(skip)]
    pub(super) has_noted_size: bool,
}

impl Oom {
    /// Not yet judged.
    pub(super) fn new(form: Form, source: Option<String>, figures: Figures) -> Self {
        Self {
            cause: Cause::Incomplete,
            also: Vec::new(),
            verdict: String::new(),
            advice: Vec::new(),
            figures,
            limit_range: None,
            short_by: None,
            form,
            source,
            line: None,
            rank: None,
            device: None,
            event: None,
            survived: None,
            workspace_search: false,
            site: None,
            moment: None,
            notes: Vec::new(),
            predates_expandable: false,
            allocator: AllocatorKind::Pytorch,
            breakdown: None,
            largest_free: None,
            has_noted_size: false,
        }
    }

    pub(super) fn of_message(source: &str, message: &Message, size: Option<Size>) -> Self {
        let mut figures = message.figures;
        figures.limit = figures.limit.or(size.and_then(|size| size.limit));
        figures.total = figures
            .total
            .or(size.and_then(|size| size.card.map(|card| card.total).or(size.capacity)));
        let mut oom = Self {
            line: Some(message.line),
            rank: message.rank,
            device: message.device,
            notes: message.notes.clone(),
            predates_expandable: message.is_old,
            allocator: message.allocator,
            breakdown: message.parts.map(|(breakdown, _)| breakdown),
            largest_free: message.parts.map(|(_, largest_bytes)| largest_bytes),
            ..Self::new(message.form, Some(source.to_owned()), figures)
        };
        oom.judge();
        oom
    }

    pub(super) fn judge(&mut self) {
        let (cause, also) = match self.form {
            Form::Host => (Cause::Unexplained, Vec::new()),
            Form::Metal if self.figures.limit.is_some() => (Cause::Limit, Vec::new()),
            _ => self.figures.judge(),
        };
        (self.cause, self.also) = (cause, also);
        self.short_by = self.figures.short_by().filter(|_| self.limit_range.is_none());
        self.verdict = wording::verdict(self);
        self.advice = wording::advice(self).into_iter().map(|(_, advice)| advice).collect();
    }

    /// Where the reserved memory was and the largest free block, if anything tells.
    pub(super) fn parts(&self) -> Option<(Breakdown, u64)> {
        let recorded = self.moment.as_ref().map(|moment| (moment.breakdown, moment.largest_free));
        recorded.or(self.breakdown.zip(self.largest_free))
    }

    /// The higher, the more this failure deserves to lead an answer.
    pub(super) fn weight(&self) -> impl Ord + use<> {
        (
            self.survived != Some(true),
            !self.workspace_search,
            self.form == Form::Snapshot,
            self.form != Form::Warning,
            self.cause != Cause::Incomplete,
        )
    }
}
