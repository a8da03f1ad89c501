//! A message with its blanks squeezed out, and the sizes that stand before or after its phrases.

use crate::size::parse_size;

/// PyTorch prints the largest 64-bit number, 17179869184.00 GiB, for a size that it does not know.
const UNKNOWN_BYTES: u64 = 1 << 62;
const UNITS: [&str; 9] = ["bytes", "kib", "mib", "gib", "tib", "kb", "mb", "gb", "tb"];

/// The text without blanks, and without any punctuation that the messages do not depend on.
pub(super) fn squeezed(text: &str) -> impl Iterator<Item = char> {
    let is_kept = |c: &u8| {
        c.is_ascii_alphanumeric() || matches!(c, b'.' | b',' | b';' | b':' | b'(' | b')' | b'/')
    };
    text.bytes().filter(is_kept).map(char::from)
}

/// A message in lower case, with no blanks.
#[derive(Clone, Copy)]
pub(super) struct Text<'a>(pub &'a str);

impl Text<'_> {
    pub fn after(self, phrase: &str) -> Option<u64> {
        Some(leading_size(self.0.split_once(phrase)?.1)?.0)
    }

    pub fn before(self, phrase: &str) -> Option<u64> {
        self.all_before(phrase).next()
    }

    pub fn all_before(self, phrase: &str) -> impl Iterator<Item = u64> {
        self.0.match_indices(phrase).filter_map(move |(at, _)| {
            let unit = UNITS.iter().find(|&unit| self.0[..at].ends_with(unit))?;
            let start = self.0[..at - unit.len()].trim_end_matches(is_numeric).len();
            Some(leading_size(self.0[start..at].trim_start_matches(['.', ',']))?.0)
        })
    }

    pub fn number_after(self, phrase: &str) -> Option<u64> {
        let rest = self.0.split_once(phrase)?.1;
        let digits = rest.split(|c: char| !c.is_ascii_digit()).next()?;
        digits.parse().ok().filter(|&number| number < UNKNOWN_BYTES)
    }
}

fn is_numeric(character: char) -> bool {
    character.is_ascii_digit() || matches!(character, '.' | ',')
}

/// The size that the text begins with, and the rest.
pub(super) fn leading_size(text: &str) -> Option<(u64, &str)> {
    let rest = text.trim_start_matches(is_numeric);
    let unit = UNITS.iter().find(|&unit| rest.starts_with(unit))?;
    Some((size_of(&text[..text.len() - rest.len()], unit)?, &rest[unit.len()..]))
}

pub(super) fn size_of(number: &str, unit: &str) -> Option<u64> {
    // PyTorch prints two decimals in the process's locale, so three digits are thousands.
    let (whole, decimals) = match number.rsplit_once(['.', ',']) {
        Some((whole, decimals)) if decimals.len() != 3 || !number.contains(',') => {
            (whole, decimals)
        }
        _ => (number, ""),
    };
    let value: f64 = format!("{}.{decimals}", whole.replace(['.', ','], "")).parse().ok()?;
    let bytes = (value * parse_size(&format!("1{unit}")).ok()? as f64).round() as u64;
    (bytes < UNKNOWN_BYTES).then_some(bytes)
}
