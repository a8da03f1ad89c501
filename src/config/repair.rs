//! Corrects a settings string that PyTorch refuses. It never invents a value or drops a word.

use vramsim_core::{Key, ValueKind as Kind};

use super::keys::{self, BACKEND, RESERVE};
use crate::parse_size;

/// The most words that a key can have been spelled in.
const KEY_WORDS: usize = 5;

/// The words of a string, whatever separates them. A list is one word.
fn words_of(text: &str) -> Vec<String> {
    let (mut words, mut is_in_list) = (vec![String::new()], false);
    for character in text.chars() {
        let character = match character {
            '=' | '：' => ':',
            ';' | '，' | '；' => ',',
            other => other,
        };
        is_in_list = (is_in_list || character == '[') && character != ']';
        let is_noise =
            character.is_whitespace() || "\"'`“”‘’{}()\\\u{feff}\u{200b}".contains(character);
        match words.last_mut() {
            Some(_) if !is_in_list && (is_noise || ",:".contains(character)) => {
                words.push(String::new())
            }
            Some(word) if !is_noise => word.push(character),
            _ => {}
        }
    }
    words.retain(|word| !word.is_empty());
    words
}

/// The key that begins these words, and how many of them it takes.
fn key_at(words: &[String]) -> Option<(&'static Key, usize)> {
    let spelled_out = (2..=KEY_WORDS.min(words.len())).rev().find_map(|count| {
        let letters = keys::letters(&words[..count].concat());
        keys::of_pytorch().find(|key| keys::letters(key.name) == letters).map(|key| (key, count))
    });
    spelled_out.or_else(|| Some((keys::meant(words.first()?)?, 1)))
}

pub(super) fn repaired(text: &str) -> Option<String> {
    let (words, mut items) = (words_of(text), Vec::new());
    let mut rest = words.as_slice();
    while let Some(first) = rest.first() {
        let alone = backend(first).and(keys::named(BACKEND)).map(|key| (key, 0));
        let (key, taken) = key_at(rest).or(alone)?;
        let end = (taken.max(1)..rest.len()).find(|&at| key_at(&rest[at..]).is_some());
        let (item, later) = rest.split_at(end.unwrap_or(rest.len()));
        let is_in_gib = keys::letters(first).ends_with("gb");
        items.push(format!("{}:{}", key.name, value(key, &item[taken..], is_in_gib)?));
        rest = later;
    }
    Some(items.join(","))
}

fn backend(word: &str) -> Option<&'static str> {
    let word = if word.eq_ignore_ascii_case("async") { "cudaMallocAsync" } else { word };
    keys::nearest(word, ["native", "cudaMallocAsync"].into_iter())
}

fn value(key: &Key, words: &[String], is_in_gib: bool) -> Option<String> {
    let is_digit = |word: &String| word.starts_with(|it: char| it.is_ascii_digit());
    // Commas within a number were taken for separators.
    let parts = words
        .iter()
        .enumerate()
        .map(|(at, word)| if at > 0 && is_digit(word) { format!(",{word}") } else { word.clone() });
    let text: String = parts.collect();
    let text = text.trim_end_matches('.');
    let text = text.strip_prefix('<').and_then(|it| it.strip_suffix('>')).unwrap_or(text);
    match key.kind {
        _ if key.name == RESERVE && text.contains(['G', 'g']) => {
            parse_size(text).ok().map(|bytes| format!("{}G", bytes as f64 / f64::from(1 << 30)))
        }
        Kind::Flag => {
            let is_in = |words: &[&str]| words.iter().any(|it| it.eq_ignore_ascii_case(text));
            let is_on = is_in(&["", "true", "ture", "1", "yes", "on", "enable", "enabled"]);
            let is_off = is_in(&["false", "flase", "0", "no", "off", "disable", "disabled"]);
            (is_on || is_off).then(|| if is_on { "True" } else { "False" }.to_owned())
        }
        Kind::Backend => backend(text).map(str::to_owned),
        Kind::Mebibytes => {
            let unit = if is_in_gib { "GiB" } else { "MiB" };
            let unit = if text.ends_with(char::is_alphabetic) { "" } else { unit };
            parse_size(&format!("{text}{unit}")).ok().map(|bytes| (bytes >> 20).to_string())
        }
        Kind::Fraction => {
            let number: f64 = text.trim_end_matches('%').replace(',', ".").parse().ok()?;
            let is_percent = text.ends_with('%') || (10.0..=100.0).contains(&number);
            Some(if is_percent { number / 100.0 } else { number }.to_string())
        }
        Kind::Divisions if text.starts_with('[') => Some(text.to_owned()),
        Kind::Count | Kind::Divisions => text.parse::<u64>().ok().map(|count| count.to_string()),
    }
}
