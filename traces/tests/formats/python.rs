//! Python as the judge: its picklers write what we read, and it reads what we write.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use vramsim_traces::{read_path, write_path};

use crate::support::*;

fn peer(arguments: &[&OsStr]) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/peer.py");
    let output = Command::new("python3").arg(script).args(arguments).output().expect("python3");
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
}

fn variable(name: &str) -> PathBuf {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .unwrap_or_else(|| panic!("set {name}"))
        .into()
}

fn assert_python_sees_no_change(originals: &[PathBuf]) {
    assert!(!originals.is_empty());
    let folder = tempfile::tempdir().unwrap();
    let mut arguments = vec![PathBuf::from("compare")];
    for (index, original) in originals.iter().enumerate() {
        let copy = folder.path().join(index.to_string());
        write_path(&read_path(original, |_| {}).unwrap(), &copy).unwrap();
        arguments.extend([original.clone(), copy]);
    }
    peer(&arguments.iter().map(|path| path.as_os_str()).collect::<Vec<_>>());
}

fn assert_all_match(folder: &Path, original: &Path, count: usize) {
    let expected = read_path(original, |_| {}).unwrap();
    let paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(paths.len(), count);
    for path in paths {
        let actual = read_path(&path, |_| {}).unwrap_or_else(|error| panic!("{path:?}: {error}"));
        assert_same(&actual, &expected, &path.display().to_string());
    }
}

#[test]
fn every_pickler_protocol_sharing_and_key_order_gives_the_same_snapshot() {
    let folder = tempfile::tempdir().unwrap();
    let original = sample("graphs_and_pools.default");
    peer(&["respell".as_ref(), original.as_ref(), folder.path().as_ref()]);
    assert_all_match(folder.path(), &original, 4 * (4 * 4 + 1));
}

#[test]
fn the_samples_read_and_written_are_the_same_to_python() {
    assert_python_sees_no_change(&snapshots_in(SAMPLES));
}

#[test]
#[ignore = "needs the recordings in VRAMSIM_CORPUS"]
fn the_corpus_read_and_written_is_the_same_to_python() {
    let corpus = variable("VRAMSIM_CORPUS");
    let mut paths = snapshots_in(corpus.join("public-snapshots"));
    paths.extend(snapshots_in(corpus.join("traces")));
    // Python needs minutes and gigabytes to compare the benchmark's recording.
    paths.retain(|path| fs::metadata(path).unwrap().len() < 1 << 20);
    assert_python_sees_no_change(&paths);
}

#[test]
#[ignore = "needs the path of PyTorch's _memory_viz.py in VRAMSIM_MEMORY_VIZ"]
fn pytorchs_viewer_reads_what_we_write_and_we_read_its_pages() {
    let viewer = variable("VRAMSIM_MEMORY_VIZ");
    for original in snapshots_in(SAMPLES) {
        let (copy, pages) = (tempfile::NamedTempFile::new().unwrap(), tempfile::tempdir().unwrap());
        write_path(&read_path(&original, |_| {}).unwrap(), &copy).unwrap();
        let paths = [Path::new("view"), &viewer, &original, copy.path(), pages.path()];
        peer(&paths.map(Path::as_os_str));
        assert_all_match(pages.path(), &original, 2);
    }
}
