//! Finds the messages that the table lists.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::AhoCorasick;

use super::failures::MOST_MESSAGES;
use super::lines::Lines;
use crate::oom::known::{Known, Row, Sign, TABLE, Value, Values, Wording};
use crate::oom::{Figures, Form, Oom};

/// How far apart the lines in which one failure is reported can be.
const GAP_BYTES: usize = 600;
/// How far before a message the words that rule it out can be.
const UNLESS_BYTES: usize = 8 << 10;

static WORDINGS: LazyLock<Vec<(&Row, &Sign)>> = LazyLock::new(|| {
    let of = |row: &'static Row| row.signs.iter().map(move |sign| (row, sign));
    TABLE.message.iter().flat_map(of).collect()
});

#[expect(clippy::expect_used, reason = "it fails only on millions of patterns")]
static HEADS: LazyLock<AhoCorasick> = LazyLock::new(|| {
    AhoCorasick::new(WORDINGS.iter().map(|(_, sign)| &sign.wording.head)).expect("few patterns")
});

/// The wordings in which one failure was reported.
struct Report {
    span: Range<usize>,
    /// Indices into `WORDINGS`, where the more specific come first.
    wordings: Vec<usize>,
    values: Values,
}

impl Report {
    fn row(&self) -> &'static Row {
        WORDINGS[self.wordings.iter().copied().min().unwrap_or(0)].0
    }

    fn goes_on_with(&self, next: &Self) -> bool {
        let (first, second) = (self.row(), next.row());
        let is_related = first.id == second.id
            || first.library.is_some() && first.library == second.library
            || second.is_vague && !first.is_vague
            || first.is_vague && first.resource == second.resource;
        let is_new = !self.wordings.contains(&next.wordings[0]);
        // A warning would hide the error beside it, unless it is only that error's first words.
        let hides = |one: &Row, other: &Row| one.is_warning && !one.is_vague && !other.is_warning;
        let is_apart = hides(first, second)
            || hides(second, first)
            || first.is_warning && second.is_warning && first.resource != second.resource;
        let reach = if is_related && is_new && !is_apart { GAP_BYTES } else { 0 };
        next.span.start < self.span.end + reach
    }

    /// Whether a single wording means what its row says.
    fn is_meant(&self, lines: &Lines) -> bool {
        let ((row, sign), Range { start, end }) = (WORDINGS[self.wordings[0]], self.span.clone());
        let line_end = lines.end_of_line(end - 1).min(end + GAP_BYTES);
        let around = &lines.text[start.saturating_sub(UNLESS_BYTES)..line_end];
        (!self.values.is_empty() || !lines.is_source(start))
            && row.allows(&|name| self.values.get(name).copied())
            && !row.is_ruled_out(sign, around)
    }
}

/// The messages that begin at or after `from`, each with the part of the text that it takes.
pub(super) fn find(lines: &Lines, from: usize) -> Vec<(Range<usize>, Oom)> {
    let read = |head: aho_corasick::Match| {
        let (start, index) = (from + head.start(), head.pattern().as_usize());
        let (end, values) = read_at(&WORDINGS[index].1.wording, lines, start)?;
        Some(Report { span: start..end, wordings: vec![index], values })
    };
    let mut found: Vec<_> =
        HEADS.find_overlapping_iter(&lines.text[from..]).filter_map(read).collect();
    found.sort_by_key(|report| (report.span.start, report.wordings[0]));
    let mut reports: Vec<Report> = Vec::new();
    let mut errors = 0;
    for next in found.into_iter().filter(|report| report.is_meant(lines)) {
        match reports.last_mut() {
            Some(last) if last.goes_on_with(&next) => {
                last.span.end = last.span.end.max(next.span.end);
                last.wordings.extend(next.wordings);
                last.values = next.values.into_iter().chain(last.values.clone()).collect();
            }
            _ if errors > MOST_MESSAGES => break,
            _ => {
                errors += usize::from(!next.row().is_warning);
                reports.push(next);
            }
        }
    }
    let message = |report: Report| {
        let known = Known::of_message(report.row(), report.values);
        let form = known.form().unwrap_or(Form::Library);
        (report.span, Oom { known, ..Oom::new(form, None, Figures::default()) })
    };
    reports.into_iter().map(message).collect()
}

fn read_at(wording: &'static Wording, lines: &Lines, start: usize) -> Option<(usize, Values)> {
    let (end, fields) = wording.read_at(&lines.text, start)?;
    if wording.is_whole_line && !lines.is_line(start..end) {
        return None;
    }
    let values = fields.into_iter().filter_map(|mut field| {
        if field.span.end == end {
            field.span.end = lines.end_of_last_number(field.span.clone());
        }
        Some((field.name, field.value(&lines.text)?))
    });
    Some((end, values.collect()))
}

/// Adds the numbers that a failure's rows look for, from its own text or else the nearest before it.
pub(super) fn add_details(oom: &mut Oom, lines: &Lines, before: Range<usize>, own: Range<usize>) {
    for wording in oom.known.rows().flat_map(|row| &row.details) {
        let starts = |part: &Range<usize>| -> Vec<_> {
            let found = lines.text[part.clone()].match_indices(&wording.head);
            found.map(|(at, _)| part.start + at).collect()
        };
        let mut starts = starts(&own).into_iter().chain(starts(&before).into_iter().rev());
        let found = starts.find_map(|start| read_at(wording, lines, start));
        for (name, value) in found.into_iter().flat_map(|(_, values)| values) {
            oom.known.values.entry(name).or_insert(value);
        }
    }
    let mut take = |name| match oom.known.values.remove(name)? {
        Value::Size(number) | Value::Count(number) => Some(number),
        Value::Decimal(_) => None,
    };
    oom.figures.requested = oom.figures.requested.or(take("requested"));
    oom.figures.total = oom.figures.total.or(take("total"));
    oom.figures.free = oom.figures.free.or(take("free"));
    oom.device = oom.device.or(take("device").and_then(|device| device.try_into().ok()));
}

/// By library, the first value that a log gives for each setting. Another process may print it.
#[derive(Default)]
pub(super) struct Settings(BTreeMap<Option<&'static str>, Values>);

impl Settings {
    pub fn read(&mut self, lines: &Lines) {
        for row in &TABLE.setting {
            let found = row.signs.iter().find_map(|Sign { wording, .. }| {
                let mut starts = lines.text.match_indices(&wording.head);
                starts.find_map(|(start, _)| read_at(wording, lines, start))
            });
            for (name, value) in found.into_iter().flat_map(|(_, values)| values) {
                self.0.entry(row.library.as_deref()).or_default().entry(name).or_insert(value);
            }
        }
    }

    pub fn add_to(&self, known: &mut Known) {
        for (name, value) in self.0.get(&known.library).into_iter().flatten() {
            known.values.entry(name).or_insert(*value);
        }
    }
}
