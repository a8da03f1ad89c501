//! Peels compression and encodings off an input until a pickle or JSON is left.

mod gzip;
mod html;
mod sniff;

use std::io::{self, BufReader, Cursor, ErrorKind, Read};
use std::ops::ControlFlow;

use encoding_rs_io::DecodeReaderBytesBuilder;
use liblzma::bufread::XzDecoder;
use liblzma::stream::{CONCATENATED, Stream};

use self::sniff::{HEAD_BYTES, Sniffed, Wrapper};
use crate::limits::Progress;
use crate::{FileKind, ReadError, Result, limits};

const BUFFER_BYTES: usize = 64 << 10;

pub(crate) type Content<'a> = Box<dyn Read + 'a>;

/// The notations that a snapshot comes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Syntax {
    Pickle,
    Json,
    RmmLog,
}

pub(crate) fn open<'a>(
    input: impl Read + 'a,
    progress: impl FnMut(u64) + 'a,
    counts: &'a Progress,
) -> Result<(Syntax, Content<'a>)> {
    peel(input, progress, counts, |head| match sniff::sniff(head)? {
        Sniffed::Content(syntax) => Ok(ControlFlow::Break(syntax)),
        Sniffed::Wrapped(wrapper) => Ok(ControlFlow::Continue(wrapper)),
    })
}

/// Opens text of any kind, as UTF-8.
pub(crate) fn open_text<'a>(input: impl Read + 'a, counts: &'a Progress) -> Result<Content<'a>> {
    let look = |head: &[u8]| match sniff::sniff(head) {
        Ok(Sniffed::Content(Syntax::Pickle)) => Err(FileKind::Binary.into()),
        Ok(Sniffed::Content(Syntax::Json | Syntax::RmmLog) | Sniffed::Wrapped(Wrapper::Html))
        | Err(ReadError::NotASnapshot(FileKind::Text)) => Ok(ControlFlow::Break(())),
        Ok(Sniffed::Wrapped(wrapper)) => Ok(ControlFlow::Continue(wrapper)),
        Err(ReadError::NotASnapshot(FileKind::Binary)) if sniff::is_text_among_nuls(head) => {
            Ok(ControlFlow::Break(()))
        }
        Err(error) => Err(error),
    };
    Ok(peel(input, |_| {}, counts, look)?.1)
}

/// Takes off the wrappers that `look` finds in the first bytes, until it finds the content.
fn peel<'a, T>(
    input: impl Read + 'a,
    progress: impl FnMut(u64) + 'a,
    counts: &'a Progress,
    look: impl Fn(&[u8]) -> Result<ControlFlow<T, Wrapper>>,
) -> Result<(T, Content<'a>)> {
    let mut content = Layer::guard(Source { input, progress, counts }, "file", counts);
    for _ in 0..=limits::LAYERS.max {
        let mut head = Vec::with_capacity(HEAD_BYTES);
        content.by_ref().take(HEAD_BYTES as u64).read_to_end(&mut head)?;
        let found = look(&head)?;
        let whole = Box::new(Cursor::new(head).chain(content));
        match found {
            ControlFlow::Break(found) => return Ok((found, whole)),
            ControlFlow::Continue(wrapper) => content = unwrap(wrapper, whole, counts)?,
        }
    }
    Err(limits::LAYERS.exceeded())
}

/// Reads what follows a pickle, because compressed formats keep their checksums at the end.
pub(crate) fn drain(content: Content<'_>) -> Result<()> {
    io::copy(&mut content.take(limits::IDLE_BYTES.max / 2), &mut io::sink())?;
    Ok(())
}

fn unwrap<'a>(wrapper: Wrapper, content: Content<'a>, counts: &'a Progress) -> Result<Content<'a>> {
    let mut content = BufReader::with_capacity(BUFFER_BYTES, content);
    let format = wrapper.name();
    Ok(match wrapper {
        Wrapper::Gzip => Layer::guard(gzip::Members::new(content), format, counts),
        Wrapper::Xz => {
            let stream = Stream::new_stream_decoder(1 << limits::MAX_WINDOW_LOG, CONCATENATED)
                .map_err(io::Error::from)?;
            Layer::guard(XzDecoder::new_stream(content, stream), format, counts)
        }
        Wrapper::Zstd => {
            let mut decoder = zstd::Decoder::with_buffer(content)?;
            decoder.window_log_max(limits::MAX_WINDOW_LOG)?;
            Layer::guard(decoder, format, counts)
        }
        Wrapper::Utf8Mark => {
            content.read_exact(&mut [0; 3])?;
            Box::new(content)
        }
        Wrapper::Utf16(encoding) => {
            let mut builder = DecodeReaderBytesBuilder::new();
            builder.encoding(Some(encoding)).strip_bom(true);
            Layer::guard(builder.build(content), format, counts)
        }
        Wrapper::Html => Layer::guard(html::embedded_pickle(content)?, format, counts),
    })
}

/// The caller's input, counted.
struct Source<'a, R, P> {
    input: R,
    progress: P,
    counts: &'a Progress,
}

impl<R: Read, P: FnMut(u64)> Read for Source<'_, R, P> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = loop {
            match self.input.read(buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => break result.map_err(ReadError::Io)?,
            }
        };
        let total = self.counts.input_bytes.get() + count as u64;
        self.counts.input_bytes.set(total);
        (self.progress)(total);
        Ok(count)
    }
}

/// One decoder. It names its format in errors, and refuses a decompression bomb.
struct Layer<'a, R> {
    decoder: R,
    format: &'static str,
    counts: &'a Progress,
    records_seen: u64,
    /// The bytes produced since `counts.records` last grew.
    idle_bytes: usize,
    total_bytes: usize,
}

impl<'a, R: Read + 'a> Layer<'a, R> {
    fn guard(decoder: R, format: &'static str, counts: &'a Progress) -> Content<'a> {
        Box::new(Self { decoder, format, counts, records_seen: 0, idle_bytes: 0, total_bytes: 0 })
    }
}

impl<R: Read> Read for Layer<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let format = self.format;
        let count = self.decoder.read(buffer).map_err(|error| match error.downcast() {
            Ok(from_below) => from_below,
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => ReadError::CutOff { format },
            Err(error) => ReadError::Damaged { format, problem: error.to_string() },
        })?;
        if self.records_seen != self.counts.records.get() {
            self.records_seen = self.counts.records.get();
            self.idle_bytes = 0;
        }
        self.idle_bytes += count;
        limits::IDLE_BYTES.check(self.idle_bytes)?;
        self.total_bytes = self.total_bytes.saturating_add(count);
        limits::unpacked_bytes_of(self.counts.input_bytes.get()).check(self.total_bytes)?;
        Ok(count)
    }
}
