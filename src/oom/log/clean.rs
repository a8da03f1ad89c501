//! Removes from a lower-case line what terminals, loggers and encoders added to it.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Regex, RegexBuilder};

/// No logger's prefix is longer.
const PREFIX_BYTES: usize = 160;
/// The journal's host and process, or the host that pdsh and its kin name.
const HOST: &str = r"[\w.-]+ [\w./@-]+\[\d+\]:|(?:\d+(?:\.\d+){3}|[a-z][a-z.-]*\d[a-z\d.-]*): ";
/// It may also be a message's first word, so it counts only before more of a prefix, or if repeated.
const LEVEL: &str = "(?:error|warning|info|debug|critical|stderr|stdout)[: ]";

#[expect(clippy::expect_used, reason = "the patterns are constants, and the tests use each")]
fn pattern(text: &str) -> Regex {
    RegexBuilder::new(text).unicode(false).build().expect("a valid pattern")
}

static BREAK: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\\+[nr]|\\+u000[ad]|#01[25]|<br ?/?>|&#(?:10|13|xa);"));

static DECORATION: LazyLock<Regex> = LazyLock::new(|| {
    let colour =
        r"(?:\x1b|\\+(?:u001b|x1b|033|e)|#033|\^\[|␛|(?u:\x{fffd}))\[[0-9;?]*[a-z]|\[[0-9;]+m";
    pattern(&format!(
        r"{colour}|\\+t|\\+u[0-9a-f]{{4}}|\\+xa0|&#?\w{{2,6}};|</?(?:span|b|i|p|div|code|pre)\b(?u:[^<>])*>"
    ))
});

static PREFIX: LazyLock<Regex> = LazyLock::new(|| {
    let parts = [
        r"\[(?u:[^\[\]]){0,80}\]:?",             // [rank0]:  [engine.py:160]
        r"\([ -'*-~]{0,80}pid=[ -'*-~]{0,40}\)", // (Worker pid=12)
        r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec) +\d\d? \d\d:\d\d:\d\d(?:\.\d+)?",
        HOST,
        r"std(?:err|out) [fp] ", // Kubernetes
        r"(?:\d{4}[-/])?\d\d[-/]\d\d(?:[-/]\d{2,4})?[t ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:z|[+-]\d\d:?\d\d)?",
        r"\d\d:\d\d:\d\d(?:[.,]\d+)?",
        r"[iwef]\d{3,4} [\d:.]+ +\d+ [!-~]+\]", // glog
        r"\d+:\s",                              // srun --label
        r"[\w.-]{1,40} +\|\s",                  // docker compose
        r"e {3,}",                              // pytest
        r"<std(?:err|out)>:",                   // mpirun
        r"[|>#-]|│",
    ];
    pattern(&format!(r"^(?:(?:\s*{LEVEL})?\s*(?:{}))+", parts.join("|")))
});

static LAST_LEVEL: LazyLock<Regex> = LazyLock::new(|| pattern(&format!(r"^\s*{LEVEL}")));

static RANK: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?:rank|\[default|\btp|_tp)[ =:_]?(\d+)|^\s*(\d+):\s|^\[\d+,(\d+)\]")
});

static ORIGIN: LazyLock<Regex> =
    LazyLock::new(|| pattern(&format!(r"pid=\d+|(?:^|\s)(?:{HOST})|^[\w.-]+ +\|")));

/// Python's, IPython's and rich's frames.
static FRAME: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"^\s*(?:file \\*["~/]|[!-~]+\.py(?::\d+)? in )"#));
static EXCEPTION: LazyLock<Regex> = LazyLock::new(|| pattern(r"^ ?[\w.]+(?:error|exception):"));

static PROGRESS: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"(?:step|epoch|iter|iteration|batch|loss)[ :="'\[]{1,4}\d|it/s|s/it|(?:token|sample)s/s"#,
    )
});

/// Whether the line is of the kind that a job prints as it works.
pub(super) fn shows_progress(line: &str) -> bool {
    PROGRESS.is_match(line)
}

/// Whether two lines differ only in their digits.
pub(super) fn is_alike(first: &str, second: &str) -> bool {
    let [first, second] = [first, second].map(|it| it.bytes().filter(|c| !c.is_ascii_digit()));
    first.eq(second)
}

/// What a line is to a traceback.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Header,
    Frame,
    Exception,
    Other,
}

pub(super) fn role(body: &str) -> Role {
    // A worker's traceback follows the line that says which worker it was.
    let is_inner = body.contains("original traceback");
    if body.contains("error: caught ") || !is_inner && body.contains("traceback (most recent") {
        Role::Header
    } else if is_inner || FRAME.is_match(body) {
        Role::Frame
    } else if EXCEPTION.is_match(body) {
        Role::Exception
    } else {
        Role::Other
    }
}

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

/// The length of what a well-known launcher or logger put before the text.
pub(super) fn known_prefix(line: &str) -> usize {
    let prefix = &line[..PREFIX.find(line).map_or(0, |prefix| prefix.end())];
    // Brackets can also hold the message itself.
    if is_message(prefix) { 0 } else { prefix.len() }
}

/// The length of the whole prefix. Beyond the `known` part, that is what this line shares with the
/// one before, digits apart, up to a separator or a level.
pub(super) fn whole_prefix(line: &str, known: usize, previous: &str) -> usize {
    let pairs = line.bytes().zip(previous.bytes()).take(PREFIX_BYTES);
    let shared = pairs.take_while(|(a, b)| a == b || a.is_ascii_digit() && b.is_ascii_digit());
    let shared = &line.as_bytes()[..shared.count()];
    let is_repeated = shared.len() == line.len().min(PREFIX_BYTES);
    if is_repeated {
        return known;
    }
    let is_separator =
        |pair: &[u8]| matches!(pair, [b':' | b'|' | b']' | b'>' | b'-', b' ' | b'\t']);
    let end = shared.windows(2).rposition(is_separator).map_or(0, |at| at + 2);
    let is_prefix = end > known
        && !is_message(&line[..end])
        && !EXCEPTION.is_match(&line[known..end])
        && !line[end..].starts_with("out of memory");
    let end = if is_prefix { end + known_prefix(&line[end..]) } else { known };
    let level = LAST_LEVEL.find(&line[end..]).map(|level| end + level.end());
    level.filter(|&level| level <= shared.len()).unwrap_or(end)
}

fn is_message(prefix: &str) -> bool {
    ["of memory", "ofmemory", "alloc_failed", "allocate", "winerror", "errno"]
        .iter()
        .any(|it| prefix.contains(it))
}

pub(super) fn rank(prefix: &str) -> Option<u32> {
    RANK.captures(prefix)?.iter().skip(1).flatten().next()?.as_str().parse().ok()
}

/// The host, container or process that a prefix names.
pub(super) fn origin(prefix: &str) -> Option<&str> {
    ORIGIN.find(prefix).map(|origin| origin.as_str().trim())
}
