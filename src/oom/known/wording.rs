//! A table's wording, as a pattern over squeezed text.

use std::ops::Range;
use std::sync::OnceLock;

use regex::bytes::{Regex, RegexBuilder};
use serde::Deserialize;

use super::Value;
use crate::oom::squeezed::{size_of, squeezed};

/// Longer than any match.
const LONGEST_BYTES: usize = 1000;
const MARKS: [char; 5] = ['{', '*', '[', ']', '/'];

#[derive(Debug, Deserialize)]
#[serde(from = "String")]
pub(in crate::oom) struct Wording {
    /// The text that every match begins with.
    pub head: String,
    pub is_whole_line: bool,
    source: String,
    /// The name and the unit of each number.
    fields: Vec<(String, String)>,
    /// Made only once its head has been seen.
    regex: OnceLock<Regex>,
}

/// One number of a match.
pub(in crate::oom) struct Field {
    pub name: &'static str,
    unit: &'static str,
    pub span: Range<usize>,
}

impl From<String> for Wording {
    fn from(text: String) -> Self {
        let literal = |text: &str| squeezed(&text.to_ascii_lowercase()).collect::<String>();
        let head = literal(text.split(MARKS).next().unwrap_or_default());
        let (mut source, mut fields, mut rest) = ("^".to_owned(), Vec::new(), text.as_str());
        while let Some(at) = rest.find(MARKS) {
            source += &regex::escape(&literal(&rest[..at]));
            let mark;
            (mark, rest) = rest[at..].split_at(1);
            source += match mark {
                "*" => ".{0,240}?",
                "[" => "(?:",
                "]" => ")?",
                // A Windows path loses its separators.
                "/" => "/?",
                _ => {
                    let field;
                    (field, rest) = rest.split_once('}').unwrap_or((rest, ""));
                    let (name, unit) = field.split_once(':').unwrap_or((field, ""));
                    fields.push((name.to_owned(), unit.to_ascii_lowercase()));
                    match unit {
                        "" => r"(\d[\d.,]{0,30}(?:bytes|[kmgtp]i?b|b))",
                        "B" => r"(\d{1,30})",
                        _ => r"(\d{1,30}(?:\.\d{1,30})?)",
                    }
                }
            };
        }
        source += &regex::escape(&literal(rest));
        Self { head, is_whole_line: text.starts_with('^'), source, fields, regex: OnceLock::new() }
    }
}

impl Wording {
    #[expect(clippy::expect_used, reason = "the tables are constants, and the tests use each row")]
    fn regex(&self) -> &Regex {
        let build = || RegexBuilder::new(&self.source).unicode(false).build();
        self.regex.get_or_init(|| build().expect("brackets that pair up"))
    }

    pub fn is_in(&self, text: &str) -> bool {
        text.contains(&self.head)
            && text.match_indices(&self.head).any(|(at, _)| self.regex().is_match(window(text, at)))
    }

    /// The end and the numbers of the match that begins at `start`, if one does.
    pub fn read_at(&'static self, text: &str, start: usize) -> Option<(usize, Vec<Field>)> {
        let found = self.regex().captures(window(text, start))?;
        let fields =
            self.fields.iter().zip(found.iter().skip(1)).filter_map(|((name, unit), it)| {
                Some(Field { name, unit, span: start + it?.start()..start + it?.end() })
            });
        Some((start + found.get(0)?.end(), fields.collect()))
    }
}

fn window(text: &str, start: usize) -> &[u8] {
    &text.as_bytes()[start..text.len().min(start + LONGEST_BYTES)]
}

impl Field {
    pub fn value(&self, text: &str) -> Option<Value> {
        let text = &text[self.span.clone()];
        match self.unit {
            "n" => text.parse().map(Value::Count).or(text.parse().map(Value::Decimal)).ok(),
            "" => {
                let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
                size_of(number, unit).map(Value::Size)
            }
            unit => size_of(text, unit).map(Value::Size),
        }
    }
}
