//! RMM's allocation log: CSV with the columns `Thread,Time,Action,Pointer,Size,Stream`.

use std::io::{BufRead, BufReader, Cursor, Read};

use csv::{ByteRecord, ReaderBuilder, Trim};
use rustc_hash::FxHashMap;
use vramsim_core::{Action, Stream};

use crate::error::excerpt;
use crate::limits::Progress;
use crate::{ReadError, Result, Snapshot, TraceEvent, limits};

const FORMAT: &str = "RMM log";
const DELIMITERS: [u8; 4] = *b",;\t|";
const DAY_US: u64 = 86_400_000_000;

/// Where the columns are. A spreadsheet may have moved them, or added others.
#[derive(Clone, Copy)]
struct Header {
    delimiter: u8,
    action: usize,
    pointer: usize,
    size: usize,
    time: Option<usize>,
    stream: Option<usize>,
}

impl Header {
    /// `None` if the line is no header. If a header lacks a column, the error is that column's name.
    fn parse(line: &[u8]) -> Option<Result<Self, &'static str>> {
        DELIMITERS.into_iter().find_map(|delimiter| {
            let column = |name: &str| {
                line.split(|&byte| byte == delimiter).position(|field| {
                    let letters = field.iter().filter(|byte| byte.is_ascii_alphabetic());
                    letters.map(u8::to_ascii_lowercase).eq(name.bytes())
                })
            };
            let (time, stream) = (column("time"), column("stream"));
            let is_alike = time.and(stream).and(column("thread")).is_some();
            match [column("action"), column("pointer"), column("size")] {
                [Some(action), Some(pointer), Some(size)] => {
                    Some(Ok(Self { delimiter, action, pointer, size, time, stream }))
                }
                [None, Some(_), Some(_)] if is_alike => Some(Err("Action")),
                [Some(_), None, Some(_)] if is_alike => Some(Err("Pointer")),
                [Some(_), Some(_), None] if is_alike => Some(Err("Size")),
                _ => None,
            }
        })
    }
}

fn is_line_end(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

/// Whether the start of a text has the log's header, perhaps below a title.
pub(crate) fn is_log(head: &[u8]) -> bool {
    head.split(is_line_end).any(|line| Header::parse(line).is_some())
}

/// Reads up to the end of the header, and says how many lines that was.
fn find_header(text: &mut impl BufRead) -> Result<(Header, u64)> {
    let (mut line, mut lines) = (Vec::new(), 0);
    for byte in text.bytes().chain([Ok(b'\n')]) {
        let byte = byte?;
        if !is_line_end(&byte) {
            line.push(byte);
        } else if let Some(header) = Header::parse(&std::mem::take(&mut line)) {
            let lacks = |name| bad_row(lines + 1, format!("it has no {name} column"));
            return Ok((header.map_err(lacks)?, lines + u64::from(byte == b'\n')));
        }
        lines += u64::from(byte == b'\n');
    }
    Err(ReadError::CutOff { format: FORMAT })
}

pub(crate) fn parse(content: impl Read, counts: &Progress) -> Result<Snapshot> {
    let mut text = BufReader::new(content);
    let (header, lines_above) = find_header(&mut text)?;
    // This byte ends up in the last row if that has no line end, as when its writer was killed.
    let text = text.chain(Cursor::new(b"\0"));
    let mut builder = ReaderBuilder::new();
    builder.delimiter(header.delimiter).has_headers(false).flexible(true).trim(Trim::All);
    let (mut rows, mut row, mut log) =
        (builder.from_reader(text), ByteRecord::new(), Log::default());
    while rows.read_byte_record(&mut row).map_err(io_error)? {
        counts.count_record();
        limits::EVENTS.check(log.events.len())?;
        limits::events_in(counts.input_bytes.get()).check(log.events.len())?;
        match log.add(header, &row) {
            Err(_) if row.as_slice().ends_with(b"\0") => break,
            Err(problem) => {
                let line = lines_above + row.position().map_or(0, csv::Position::line);
                return Err(bad_row(line, problem));
            }
            Ok(()) => {}
        }
    }
    let histories = vec![log.finish()];
    Ok(Snapshot { histories, segments_missing: true, is_request_log: true, ..Snapshot::default() })
}

fn bad_row(line: u64, problem: String) -> ReadError {
    ReadError::BadRow { format: FORMAT, line, problem }
}

fn io_error(error: csv::Error) -> ReadError {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error.into(),
        other => ReadError::Damaged { format: FORMAT, problem: format!("{other:?}") },
    }
}

#[derive(Default)]
struct Log {
    events: Vec<TraceEvent>,
    /// The blocks in use, by address.
    live: FxHashMap<u64, TraceEvent>,
    /// Blocks that were freed but never allocated, and so are older than the log.
    older: Vec<TraceEvent>,
    time_us: u64,
}

impl Log {
    fn add(&mut self, header: Header, row: &ByteRecord) -> Result<(), String> {
        let field = |column: usize| {
            let text = std::str::from_utf8(row.get(column).unwrap_or_default()).unwrap_or("?");
            text.trim_matches(|it: char| it.is_whitespace() || matches!(it, '"' | '\'' | '\0'))
        };
        let is = |name: &str| field(header.action).eq_ignore_ascii_case(name);
        let is_comment = field(0).starts_with('#');
        let is_blank = field(header.action).is_empty() && field(header.pointer).is_empty();
        if is_blank || is_comment || is("action") {
            return Ok(());
        }
        let wrong = |name: &str, column: usize, wanted: &str| {
            format!("its {name} is \"{}\"; wanted {wanted}", excerpt(field(column)))
        };
        let actions = [
            ("allocate", Action::Alloc),
            ("free", Action::FreeRequested),
            ("allocate failure", Action::Oom),
        ];
        let (_, action) = actions
            .into_iter()
            .find(|(name, _)| is(name))
            .ok_or_else(|| wrong("Action", header.action, "allocate, free or allocate failure"))?;
        let address = handle(field(header.pointer))
            .ok_or_else(|| wrong("Pointer", header.pointer, "0x and hex digits, or (nil)"))?;
        let size_bytes = size(field(header.size)).ok_or_else(|| {
            wrong("Size", header.size, "a whole number of bytes, with every digit")
        })?;
        let stream = header.stream.map_or(Ok(0), |column| {
            handle(field(column)).ok_or_else(|| wrong("Stream", column, "0, or 0x and hex digits"))
        })?;
        if let Some(of_day_us) = header.time.and_then(|column| time_of_day_us(field(column))) {
            let time_us = self.time_us / DAY_US * DAY_US + of_day_us;
            let is_next_day = time_us + DAY_US / 2 < self.time_us;
            // Threads log a little out of order, also around midnight.
            if self.time_us == 0 || time_us < self.time_us + DAY_US / 2 {
                self.time_us = self.time_us.max(time_us + u64::from(is_next_day) * DAY_US);
            }
        }
        let event = TraceEvent::new(action, address, size_bytes, Stream(stream));
        self.follow(TraceEvent { time_us: self.time_us, ..event });
        Ok(())
    }

    fn follow(&mut self, event: TraceEvent) {
        if event.action == Action::Oom {
            return self.events.push(TraceEvent { address: 0, ..event });
        }
        if event.address == 0 || event.size_bytes == 0 {
            return;
        }
        // An address that is handed out again was freed, whether or not the log says so.
        let mut freed = self.live.remove(&event.address);
        if freed.is_none() && event.action == Action::FreeRequested {
            // Older blocks get addresses of their own, since the log's may have been used since.
            let address = u64::MAX - self.older.len() as u64;
            let block = TraceEvent { action: Action::Alloc, address, ..event };
            self.older.push(block);
            freed = Some(block);
        }
        if let Some(block) = freed {
            let free = |action| TraceEvent { action, time_us: event.time_us, ..block };
            self.events.extend([Action::FreeRequested, Action::FreeCompleted].map(free));
        }
        if event.action == Action::Alloc {
            self.live.insert(event.address, event);
            self.events.push(event);
        }
    }

    fn finish(mut self) -> Vec<TraceEvent> {
        let time_us = self.events.first().map_or(0, |event| event.time_us);
        self.events
            .splice(..0, self.older.into_iter().map(|block| TraceEvent { time_us, ..block }));
        self.events
    }
}

/// A pointer or a stream, as `printf` or `fmt` writes one.
fn handle(text: &str) -> Option<u64> {
    match text.to_ascii_lowercase().as_str() {
        "(nil)" | "0.0" | "0,0" => Some(0),
        text => text
            .strip_prefix("0x")
            .map_or(text.parse().ok(), |hex| u64::from_str_radix(hex, 16).ok()),
    }
}

/// Digits, perhaps grouped in threes or with a zero fraction. `1.23E+09` has lost some.
fn size(text: &str) -> Option<u64> {
    let zeros = [".0", ".00", ",0", ",00"];
    let whole = zeros.iter().find_map(|zeros| text.strip_suffix(zeros)).unwrap_or(text);
    let groups = whole.split([',', '.', ' ', '\'', '\u{2019}', '\u{a0}', '\u{202f}']);
    let is_grouped = groups.clone().skip(1).all(|group| group.len() == 3);
    groups.collect::<String>().parse().ok().filter(|_| is_grouped)
}

/// `HH:MM:SS.ffffff`; older releases put a colon before the fraction. Times only label events, so
/// one that a spreadsheet has spoiled is left out.
fn time_of_day_us(text: &str) -> Option<u64> {
    let mut parts = text.split([':', '.', ',']);
    let mut next = |below: u64| parts.next()?.parse().ok().filter(|&number: &u64| number < below);
    let seconds = (next(24)? * 60 + next(60)?) * 60 + next(61)?;
    let fraction = format!("{:0<6.6}", parts.next().unwrap_or_default());
    Some(seconds * 1_000_000 + fraction.parse::<u64>().ok()?)
}
