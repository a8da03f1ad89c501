//! Removes from a lower-case line what terminals, loggers and encoders added to it.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex_lite::Regex;

#[expect(clippy::expect_used, reason = "the patterns are constants, and the tests use each")]
pub(super) fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

static BREAK: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\\+[nr]|\\+u000[ad]|#01[25]|<br ?/?>|&#(?:10|13|xa);"));

static DECORATION: LazyLock<Regex> = LazyLock::new(|| {
    let colour = r"(?:\x1b|\\+(?:u001b|x1b|033|e)|#033|\^\[|␛|\x{fffd})\[[0-9;?]*[a-z]|\[[0-9;]+m";
    pattern(&format!(
        r"{colour}|\\+t|\\+u[0-9a-f]{{4}}|\\+xa0|&#?\w{{2,6}};|</?(?:span|b|i|p|div|code|pre)\b[^<>]*>"
    ))
});

static PREFIX: LazyLock<Regex> = LazyLock::new(|| {
    let parts = [
        r"\[[^\[\]]{0,80}\]:?",            // [rank0]:  [engine.py:160]
        r"\([^()]{0,80}pid=[^()]{0,40}\)", // (Worker pid=12)
        r"(?:\d{4}[-/])?\d\d[-/]\d\d(?:[-/]\d{2,4})?[t ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:z|[+-]\d\d:?\d\d)?",
        r"\d\d:\d\d:\d\d(?:[.,]\d+)?",
        r"[iwef]\d{3,4} [\d:.]+ +\d+ \S+\]", // glog
        r"(?:error|warning|info|debug|critical|stderr|stdout)[: ]",
        r"\d+:\s",             // srun --label
        r"[\w.-]{1,40} +\|\s", // docker compose
        r"e {3,}",             // pytest
        r"<std(?:err|out)>:",  // mpirun
        r"[|>#│-]",
    ];
    pattern(&format!(r"^(?:\s*(?:{}))+", parts.join("|")))
});

static RANK: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?:rank|\[default|\btp|_tp)[ =:_]?(\d+)|^\s*(\d+):\s|^\[\d+,(\d+)\]")
});

/// The line without colours and markup, and with escaped line breaks made real.
pub(super) fn unescaped(line: &str) -> Cow<'_, str> {
    let has_escapes = line.contains(['\\', '\x1b', '#', '<', '&'])
        || line.split('[').skip(1).any(|rest| {
            rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';').starts_with('m')
        });
    if !has_escapes {
        return line.into();
    }
    DECORATION.replace_all(&BREAK.replace_all(line, "\n"), "").into_owned().into()
}

/// What a launcher or logger put before the text, and the text.
pub(super) fn split_prefix(line: &str) -> (&str, &str) {
    let (prefix, body) = line.split_at(PREFIX.find(line).map_or(0, |prefix| prefix.end()));
    // Brackets can also hold the message itself.
    if prefix.contains("memory") || prefix.contains("alloc_failed") {
        ("", line)
    } else {
        (prefix, body)
    }
}

pub(super) fn rank(prefix: &str) -> Option<u32> {
    RANK.captures(prefix)?.iter().skip(1).flatten().next()?.as_str().parse().ok()
}

/// The text without blanks, and without any punctuation that the messages do not depend on.
pub(super) fn squeezed(text: &str) -> impl Iterator<Item = char> {
    text.chars()
        .filter(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | ',' | ';' | ':' | '(' | ')'))
}
