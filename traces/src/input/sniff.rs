//! Tells what a file is from its first bytes.

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};
use memchr::memmem;
use serde::de::IgnoredAny;

use super::Syntax;
use crate::{FileKind, ReadError, Result};

/// How much [`sniff`] is shown, unless the file is shorter.
pub(super) const HEAD_BYTES: usize = 4096;

/// The integer that `torch.save` pickled first before it moved to zip files.
const TORCH_SAVE_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

const COMPRESSORS: [(&[u8], Wrapper); 3] = [
    (b"\x1f\x8b", Wrapper::Gzip),
    (b"\xfd7zXZ\0", Wrapper::Xz),
    (b"\x28\xb5\x2f\xfd", Wrapper::Zstd),
];

pub(super) enum Sniffed {
    Content(Syntax),
    Wrapped(Wrapper),
}

#[derive(Clone, Copy)]
pub(super) enum Wrapper {
    Gzip,
    Xz,
    Zstd,
    Utf8Mark,
    Utf16(&'static Encoding),
    Html,
}

impl Wrapper {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip file",
            Self::Xz => "xz file",
            Self::Zstd => "zstd file",
            Self::Utf8Mark | Self::Utf16(_) => "text",
            Self::Html => "HTML page",
        }
    }
}

pub(super) fn sniff(head: &[u8]) -> Result<Sniffed> {
    if let Some(kind) = foreign_binary(head) {
        return Err(kind.into());
    }
    for (magic, wrapper) in COMPRESSORS {
        if head.starts_with(magic) || (!head.is_empty() && magic.starts_with(head)) {
            return Ok(Sniffed::Wrapped(wrapper));
        }
    }
    let wrapper = match head {
        [0x80] | [0x80, 2..=5, ..] => return Ok(Sniffed::Content(Syntax::Pickle)),
        [b'c', names @ ..] if is_text_import(names) => return Ok(Sniffed::Content(Syntax::Pickle)),
        // Parallel compressors begin with a frame that decoders skip.
        [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Wrapper::Zstd,
        [0xef, 0xbb, 0xbf, ..] => Wrapper::Utf8Mark,
        [0xff, 0xfe, ..] | [9..=126, 0, 9..=126, 0, ..] => Wrapper::Utf16(UTF_16LE),
        [0xfe, 0xff, ..] | [0, 9..=126, 0, 9..=126, ..] => Wrapper::Utf16(UTF_16BE),
        _ => return sniff_text(head).map_err(ReadError::from),
    };
    Ok(Sniffed::Wrapped(wrapper))
}

fn foreign_binary(head: &[u8]) -> Option<FileKind> {
    let holds = |part: &[u8]| memmem::find(head, part).is_some();
    Some(match head {
        // First, because its leading length can look like the start of any other format.
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => FileKind::Checkpoint("safetensors"),
        [b'G', b'G', b'U', b'F', ..] => FileKind::Checkpoint("GGUF"),
        [0x80, ..] if memmem::find(head, TORCH_SAVE_MAGIC).is_some_and(|at| at < 16) => {
            FileKind::Checkpoint("torch.save, in its old format")
        }
        [b'P', b'K', 3, 4, ..] if holds(b"/data.pkl") || holds(b"/data/0") => {
            FileKind::Checkpoint("a zip file from torch.save")
        }
        [b'P', b'K', 3 | 5, 4 | 6, ..] => FileKind::Archive("zip"),
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => FileKind::Archive("bzip2"),
        [b'7', b'z', 0xbc, 0xaf, ..] => FileKind::Archive("7z"),
        [0x04, 0x22, 0x4d, 0x18, ..] => FileKind::Archive("lz4"),
        [b' '..=b'~', ..] if head.get(257..262) == Some(b"ustar") && head.contains(&0) => {
            FileKind::Archive("tar")
        }
        [0x80, 0..=1 | 6..=9, ..]
        | [b'(', b'd' | b'l', b'p', b'0' | b'1', b'\n', ..]
        | [b'}' | b']', b'q', 0 | 1, ..] => FileKind::UnsupportedPickle,
        _ => return None,
    })
}

/// In protocols 0 and 1 an import is `c`, then a module and a name on a line each.
fn is_text_import(names: &[u8]) -> bool {
    let is_name = |line: &[u8]| {
        !line.is_empty()
            && line.iter().all(|&byte| byte.is_ascii_alphanumeric() || b"._".contains(&byte))
    };
    let mut lines = names.splitn(3, |&byte| byte == b'\n');
    lines.by_ref().take(2).all(is_name)
        && matches!(
            lines.next(),
            Some([b'(', ..] | [b'p', b'0' | b'1', b'\n', ..] | [b'q', 0 | 1, ..])
        )
}

fn sniff_text(head: &[u8]) -> Result<Sniffed, FileKind> {
    let text = head.trim_ascii_start();
    let is_control = |byte: &&u8| matches!(byte, 0..=6 | 14..=26 | 28..=31);
    match text {
        [] if head.len() < HEAD_BYTES => Err(FileKind::Empty),
        _ if text.iter().filter(is_control).count() * 50 > text.len() => Err(FileKind::Binary),
        _ if text.starts_with(b"version https://git-lfs") => Err(FileKind::GitLfsPointer),
        [b'<', ..] if is_html(text) => Ok(Sniffed::Wrapped(Wrapper::Html)),
        [] | [b'{' | b'[', ..] if is_json(text) => Ok(Sniffed::Content(Syntax::Json)),
        _ if crate::rmm::is_log(text) => Ok(Sniffed::Content(Syntax::RmmLog)),
        _ => Err(FileKind::Text),
    }
}

/// A log that was truncated while its writer had it open has a run of NULs where its text was.
pub(super) fn is_text_among_nuls(head: &[u8]) -> bool {
    let runs: Vec<_> = head.split(|&byte| byte == 0).filter(|run| !run.is_empty()).collect();
    runs.len() <= 3 && !matches!(sniff_text(&runs.concat()), Err(FileKind::Binary))
}

fn is_html(text: &[u8]) -> bool {
    let text = text.to_ascii_lowercase();
    ["<!doctype html", "<html", "<script"]
        .iter()
        .any(|tag| memmem::find(&text, tag.as_bytes()).is_some())
}

/// Logs also begin with brackets: `[rank0]: ...`, `[2026-01-01 ...]`, `{'loss': ...}`.
fn is_json(text: &[u8]) -> bool {
    let second = text.get(1..).unwrap_or_default().trim_ascii_start().first();
    matches!(second, Some(b'"' | b'{'))
        || serde_json::from_slice::<IgnoredAny>(text).map_or_else(|error| error.is_eof(), |_| true)
}
