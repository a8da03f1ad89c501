//! Reads a pasted error of PyTorch's about its settings. The wordings are in `errors.toml`.

use regex::bytes::RegexBuilder;
use serde::Deserialize;
use vramsim_core::Key;

use super::{keys, repair};

#[derive(Deserialize)]
struct Table {
    error: Vec<Row>,
}

/// The tests read its other fields.
#[derive(Deserialize)]
struct Row {
    pattern: String,
    problem: String,
    #[serde(default)]
    is_harmless: bool,
}

/// What an error says about the string that caused it.
pub(super) struct PastedError {
    pub problem: String,
    pub is_harmless: bool,
    /// What the part that it quotes should have been.
    pub meant: Option<String>,
}

pub(crate) fn is_in(text: &str) -> bool {
    find(text).is_some()
}

#[expect(clippy::expect_used, reason = "the table is a constant, and the tests use each row")]
pub(super) fn find(text: &str) -> Option<PastedError> {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    // Every error is a sentence, and few settings strings have as many blanks.
    if text.matches(' ').count() < 2 {
        return None;
    }
    let table: Table = toml::from_str(include_str!("errors.toml")).expect("a valid table");
    table.error.into_iter().find_map(|Row { pattern, problem, is_harmless }| {
        let regex = RegexBuilder::new(&pattern).unicode(false).build().expect("a valid pattern");
        let found = regex.captures(text.as_bytes())?;
        let [option, flag] =
            ["option", "flag"].map(|name| found.name(name).map(|it| &text[it.range()]));
        let (reason, meant) =
            option.map_or_else(|| (String::new(), flag.and_then(repair::repaired)), why_unknown);
        Some(PastedError { problem: problem + &reason, is_harmless, meant })
    })
}

/// Why PyTorch did not know an option, and what was meant.
fn why_unknown(option: &str) -> (String, Option<String>) {
    let repaired = repair::repaired(option);
    let reason = match (Key::named(option), keys::meant(option)) {
        (Some(Key { since: Some(since), .. }), _) => {
            return (
                format!(" as {option}, which is real, but needs PyTorch {since} or later"),
                None,
            );
        }
        (Some(_), _) => "it is vramsim's own".to_owned(),
        _ if option.contains('=') => "a colon goes between a key and its value, not =".to_owned(),
        _ if option.contains(['"', '\'']) => {
            "a quote reached it, as when cmd sets the variable".to_owned()
        }
        (_, Some(key)) => format!("the key is {}", key.name),
        _ => "settings are written key:value and separated by commas".to_owned(),
    };
    (format!(" as {option}; {reason}"), repaired)
}
