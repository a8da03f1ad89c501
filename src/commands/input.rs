//! Reading the snapshots and settings named on the command line.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::job::Job;
use anyhow::{Context, Result, bail};
use indicatif::ProgressStyle;
use vramsim_core::TorchVersion;
use vramsim_traces::Snapshot;

use super::Console;

/// Quicker reads would only make the bar flicker.
const QUIET_TIME: Duration = Duration::from_millis(200);

/// The name of an input in messages.
pub fn name_of(path: &Path) -> String {
    if path == "-" { "standard input".to_owned() } else { path.display().to_string() }
}

/// Reads a file, or standard input for `-`. A long read shows progress if stderr is a terminal.
pub fn read_snapshot(path: &Path, console: &Console) -> Result<Snapshot> {
    if let Some(bytes) = console.in_memory(path) {
        return vramsim_traces::read(bytes, drop).with_context(|| name_of(path));
    }
    let is_stdin = path == "-";
    if is_stdin && io::stdin().is_terminal() {
        bail!("standard input is a terminal; pipe a snapshot in, or name a file");
    }
    let file_bytes =
        path.metadata().ok().filter(|file| !is_stdin && file.is_file()).map(|file| file.len());
    let template = match file_bytes {
        Some(_) => "reading {wide_bar} {bytes}/{total_bytes}",
        None => "reading {bytes}",
    };
    let bar = console.progress(file_bytes, ProgressStyle::with_template(template)?);
    let start = Instant::now();
    let progress = |read_bytes| {
        if start.elapsed() > QUIET_TIME {
            bar.set_position(read_bytes);
        }
    };
    let snapshot = if is_stdin {
        vramsim_traces::read(io::stdin().lock(), progress)
    } else {
        vramsim_traces::read_path(path, progress)
    };
    bar.finish_and_clear();
    snapshot.with_context(|| name_of(path))
}

/// Reads one snapshot, or a folder that has one for each rank.
pub fn read_job(path: &Path, console: &Console) -> Result<Job> {
    if !path.is_dir() {
        return read_snapshot(path, console).map(Job::from);
    }
    let mut job = Job::default();
    for file in snapshots_in(path).with_context(|| name_of(path))? {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        match read_snapshot(&file, console) {
            Ok(snapshot) => job.add_rank(name, snapshot),
            // A rank that is left out could be the one that fails.
            Err(error) if is_named_as_snapshot(&name) => return Err(error),
            Err(_) => console.note(format!("{name} is not a snapshot, and was left out")),
        }
    }
    if job.ranks().is_empty() {
        bail!("{}: the folder has no snapshot in it", path.display());
    }
    Ok(job)
}

pub fn is_named_as_snapshot(name: &str) -> bool {
    name.to_lowercase().split('.').skip(1).any(|suffix| matches!(suffix, "pickle" | "pkl"))
}

/// The files that are not hidden, with rank2 before rank10.
pub fn snapshots_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files =
        folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    let is_hidden = |file: &Path| {
        file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    files.retain(|file| file.is_file() && !is_hidden(file));
    files.sort_by_key(|file| (file.as_os_str().len(), file.clone()));
    Ok(files)
}

/// Refuses a `--conf` that PyTorch would, before any file is read.
pub fn check_conf(conf: Option<&str>, version: Option<TorchVersion>) -> Result<Option<String>> {
    let accept = |conf| crate::config::accept(conf, version.unwrap_or_default());
    conf.map(accept).transpose().context("--conf")
}
