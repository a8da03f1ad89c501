//! The pickle inside a page that `trace_plot` or `segment_plot` wrote.
//!
//! The page's script holds `[{"name": "snapshot.pickle", "base64": "..."}]`.

use std::io::{self, BufRead, ErrorKind, Read};

use base64::engine::general_purpose::STANDARD;
use base64::read::DecoderReader;

use crate::{FileKind, Result};

const MARKER: &[u8] = br#""base64":""#;

pub(super) fn embedded_pickle(mut page: impl BufRead) -> Result<impl Read> {
    let mut matched = 0;
    for byte in page.by_ref().bytes() {
        match byte? {
            byte if byte.is_ascii_whitespace() => {}
            byte if byte == MARKER[matched] => matched += 1,
            byte => matched = usize::from(byte == MARKER[0]),
        }
        if matched == MARKER.len() {
            break;
        }
    }
    if matched < MARKER.len() {
        return Err(FileKind::WebPage.into());
    }
    Ok(DecoderReader::new(UntilQuote(page), &STANDARD))
}

/// Reads up to a closing quote, which has to be there.
struct UntilQuote<R>(R);

impl<R: BufRead> Read for UntilQuote<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let available = self.0.fill_buf()?;
        if available.is_empty() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let available = &available[..available.len().min(buffer.len())];
        let count = memchr::memchr(b'"', available).unwrap_or(available.len());
        buffer[..count].copy_from_slice(&available[..count]);
        self.0.consume(count);
        Ok(count)
    }
}
