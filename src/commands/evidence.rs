//! Sorting what the user has into snapshots and logs.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use crate::explain::Log;
use crate::job::Job;
use anyhow::{Context, Result, anyhow, ensure};
use vramsim_traces::{FileKind, ReadError, Snapshot};

use super::Console;
use super::input::{is_named_as_snapshot, name_of, read_snapshot, snapshots_in};

const WANTED: &str = "wanted a PyTorch memory snapshot, or text with an error such as \"CUDA out \
    of memory. Tried to allocate ...\"";

pub struct Evidence<'a> {
    console: &'a Console,
    snapshots: Vec<(String, Snapshot)>,
    logs: Vec<Log>,
    /// The texts that have no out-of-memory message.
    silent: Vec<String>,
}

impl<'a> Evidence<'a> {
    /// Each input is a file, a folder, `-`, or the message itself.
    pub fn read(inputs: &[PathBuf], console: &'a Console) -> Result<(Job, Vec<Log>)> {
        let mut evidence = Self { console, snapshots: vec![], logs: vec![], silent: vec![] };
        inputs.iter().try_for_each(|input| evidence.add(input))?;
        let Self { mut snapshots, logs, silent, .. } = evidence;
        let silent = silent.join(", ");
        let is_enough = !snapshots.is_empty() || !logs.is_empty();
        ensure!(
            is_enough,
            "{silent}: there is no out-of-memory message or snapshot here; {WANTED}"
        );
        if !silent.is_empty() {
            console.note(format!("there is no out-of-memory message in {silent}"));
        }
        if snapshots.len() == 1 {
            return Ok((snapshots.remove(0).1.into(), logs));
        }
        let mut job = Job::default();
        snapshots.into_iter().for_each(|(name, snapshot)| job.add_rank(name, snapshot));
        Ok((job, logs))
    }

    fn add(&mut self, input: &Path) -> Result<()> {
        if input == "-" {
            return self.add_standard_input();
        }
        if input.is_dir() {
            return self.add_folder(input);
        }
        if input.is_file() || self.console.in_memory(input).is_some() {
            return self.add_file(input, name_of(input));
        }
        let typed = input.as_os_str().as_encoded_bytes();
        match Log::read("the message", typed).ok().filter(|log| !log.is_empty() && !input.exists())
        {
            Some(log) => self.logs.push(log),
            None => self.add_pipe(
                File::open(input).with_context(|| format!("{}: cannot read it", name_of(input)))?,
                name_of(input),
            )?,
        }
        Ok(())
    }

    fn add_standard_input(&mut self) -> Result<()> {
        if io::stdin().is_terminal() {
            let end = if cfg!(windows) { "Ctrl-Z" } else { "Ctrl-D" };
            eprintln!("Paste the error message, then press Enter and {end}.");
        }
        self.add_pipe(io::stdin().lock(), name_of(Path::new("-")))
    }

    /// A pipe can be read only once, and it may take two readings to tell what it holds.
    fn add_pipe(&mut self, mut pipe: impl io::Read, name: String) -> Result<()> {
        let mut copy = tempfile::NamedTempFile::new().context("cannot make a temporary file")?;
        io::copy(&mut pipe, &mut copy).with_context(|| format!("{name}: cannot read it"))?;
        self.add_file(copy.path(), name)
    }

    fn add_folder(&mut self, folder: &Path) -> Result<()> {
        let files = snapshots_in(folder).with_context(|| name_of(folder))?;
        ensure!(!files.is_empty(), "{}: the folder has no files; {WANTED}", folder.display());
        for file in files {
            let name = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
            match self.add_file(&file, name.clone()) {
                // A rank that is left out could be the one that fails.
                Err(error) if is_named_as_snapshot(&name) => return Err(error),
                Err(_) => self.silent.push(name),
                Ok(()) => {}
            }
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path, name: String) -> Result<()> {
        let error = match read_snapshot(path, self.console) {
            Ok(snapshot) => {
                self.snapshots.push((name, snapshot));
                return Ok(());
            }
            Err(error) => error.downcast::<ReadError>()?,
        };
        if matches!(error, ReadError::NotASnapshot(FileKind::Empty)) && !is_named_as_snapshot(&name)
        {
            self.silent.push(format!("{name} (empty)"));
            return Ok(());
        }
        let is_text =
            matches!(error, ReadError::NotASnapshot(FileKind::Text | FileKind::OtherJson(_)));
        // A log in JSON lines reads as a damaged snapshot, so any text gets a second look.
        let log = match self.console.in_memory(path) {
            Some(text) => Log::read(&name, text),
            None => File::open(path).map_err(ReadError::Io).and_then(|file| Log::read(&name, file)),
        };
        match log {
            Ok(log) if !log.is_empty() => self.logs.push(log),
            Ok(_) if is_text && !is_named_as_snapshot(&name) => self.silent.push(name),
            Err(as_log) if is_text => return Err(anyhow!(as_log).context(name)),
            _ => return Err(anyhow!(error).context(name)),
        }
        Ok(())
    }
}
