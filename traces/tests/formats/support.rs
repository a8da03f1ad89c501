//! Samples, compressors and a comparison that does not depend on tag numbers.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use vramsim_core::Tag;
use vramsim_traces::{DetailsId, Snapshot};

pub const SMALL_JSON: &str = r#"{"segments": [], "device_traces": [[{"action": "alloc",
    "addr": 4096, "size": 7, "frames": [{"filename": "größe.py", "line": 3, "name": "步"}]}]]}"#;

pub const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/samples");

pub fn sample(name: &str) -> PathBuf {
    Path::new(SAMPLES).join(format!("{name}.pickle.xz"))
}

pub fn snapshots_in(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|path| path.extension() == Some("xz".as_ref())).collect();
    paths.sort();
    assert!(!paths.is_empty());
    paths
}

pub fn sample_pickle(name: &str) -> Vec<u8> {
    let mut pickle = Vec::new();
    let file = fs::File::open(sample(name)).unwrap();
    liblzma::read::XzDecoder::new(file).read_to_end(&mut pickle).unwrap();
    pickle
}

pub fn read(bytes: impl AsRef<[u8]>) -> Snapshot {
    vramsim_traces::read(bytes.as_ref(), |_| {}).unwrap()
}

pub fn refusal(bytes: impl AsRef<[u8]>) -> String {
    vramsim_traces::read(bytes.as_ref(), |_| {}).map(|_| "a snapshot").unwrap_err().to_string()
}

pub fn pickled(snapshot: &Snapshot) -> Vec<u8> {
    let mut pickle = Vec::new();
    vramsim_traces::write(snapshot, &mut pickle).unwrap();
    pickle
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn xz(bytes: &[u8]) -> Vec<u8> {
    liblzma::encode_all(bytes, 0).unwrap()
}

pub fn zstd(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.include_checksum(true).unwrap();
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub type Compressor = fn(&[u8]) -> Vec<u8>;
pub const COMPRESSORS: [(&str, Compressor); 3] = [("gzip", gzip), ("xz", xz), ("zstd", zstd)];

/// One line for each thing in the snapshot, with stacks and details spelled out.
fn lines(snapshot: &Snapshot) -> Vec<String> {
    let frames = |tag: &mut Tag| snapshot.stacks.frames(std::mem::take(tag)).collect::<Vec<_>>();
    let Snapshot { segments_missing, settings, annotations, notes, .. } = snapshot;
    let mut lines = vec![format!("{segments_missing} {settings:?} {annotations:?} {notes:?}")];
    for mut segment in snapshot.segments.iter().cloned() {
        let mut stacks = vec![frames(&mut segment.tag)];
        stacks.extend(segment.blocks.iter_mut().map(|block| frames(&mut block.tag)));
        lines.push(format!("{segment:?} {stacks:?}"));
    }
    for history in &snapshot.histories {
        lines.push(format!("{} events", history.len()));
        for mut event in history.iter().copied() {
            let (stack, details) = (frames(&mut event.stack), snapshot.details_of(&event));
            event.details = DetailsId::NONE;
            lines.push(format!("{event:?} {details:?} {stack:?}"));
        }
    }
    lines
}

#[track_caller]
pub fn assert_same(actual: &Snapshot, expected: &Snapshot, case: &str) {
    let (actual, expected) = (lines(actual), lines(expected));
    for (actual, expected) in actual.iter().zip(&expected) {
        assert_eq!(actual, expected, "{case}");
    }
    assert_eq!(actual.len(), expected.len(), "{case}");
}

#[track_caller]
pub fn assert_says(message: &str, part: &str) {
    assert!(message.contains(part), "{message:?} does not say {part:?}");
}
