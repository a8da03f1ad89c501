//! Puts a message's numbers into a table's sentences and conditions.

use derive_more::Display;
use serde::Serialize;
use vramsim_core::Bytes;

use crate::size::parse_size;

/// A number from a message.
#[derive(Clone, Copy, Debug, Display, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Value {
    /// In bytes.
    #[display("{}", Bytes(*_0))]
    Size(u64),
    /// A whole number. It is shown with no separators, so that it can follow a flag.
    Count(u64),
    /// A share, or any other number with decimals.
    Decimal(f64),
}

type Lookup<'a> = &'a dyn Fn(&str) -> Option<Value>;

/// Replaces each `{…}`. A part in brackets is left out if it lacks a value; so is the whole text.
pub(super) fn fill(text: &str, value: Lookup<'_>) -> Option<String> {
    // Control characters, which no table has, keep the plain brackets' places.
    let text = text.replace("[[", "\x02").replace("]]", "\x03");
    let parts = text.split(['[', ']']).enumerate().map(|(index, part)| {
        let pieces = part.split(['{', '}']).enumerate().map(|(index, piece)| match index % 2 {
            0 => Some(piece.to_owned()),
            _ if piece.contains('<') => holds(piece, value).then(String::new),
            _ => evaluate(piece, value).map(|it| it.to_string()),
        });
        pieces.collect::<Option<String>>().or((index % 2 == 1).then(String::new))
    });
    Some(parts.collect::<Option<String>>()?.replace('\x02', "[").replace('\x03', "]"))
}

/// Whether `a<b` is true, or lacks a number to tell.
pub(super) fn holds(condition: &str, value: Lookup<'_>) -> bool {
    let number = |term: &str| match evaluate(term, value) {
        Some(Value::Size(number) | Value::Count(number)) => Some(number as f64),
        Some(Value::Decimal(number)) => Some(number),
        None => term.parse().ok().or_else(|| Some(parse_size(term).ok()? as f64)),
    };
    let sides = condition.split_once('<').and_then(|(less, more)| number(less).zip(number(more)));
    sides.is_none_or(|(less, more)| less < more)
}

/// A name or a whole number, or the difference or quotient of two. Nothing is rounded up.
fn evaluate(term: &str, value: Lookup<'_>) -> Option<Value> {
    use Value::{Count, Decimal, Size};
    let Some((first, second)) = term.split_once(['-', '/']) else {
        return term.parse().ok().map(Count).or_else(|| value(term));
    };
    match (evaluate(first, value)?, term.contains('-'), evaluate(second, value)?) {
        (Size(first), true, Size(second)) => (first > second).then(|| Size(first - second)),
        (Size(first), false, Size(second)) => {
            let percent = first.checked_mul(100)?.checked_div(second)?;
            (percent > 0).then(|| Decimal(percent as f64 / 100.0))
        }
        (Size(first), false, Count(second)) => first.checked_div(second).map(Size),
        (Count(first), false, Count(second)) => {
            first.checked_div(second).filter(|&it| it > 0).map(Count)
        }
        _ => None,
    }
}
