//! An output file that has either its old contents or all of the new ones.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// A file that is replaced whole or not at all.
///
/// An existing file keeps its permissions, and a symbolic link is followed. A pipe or a device
/// cannot be replaced, so it is written to in place. Dropping this unwritten changes nothing.
#[derive(Debug)]
pub struct AtomicFile {
    path: PathBuf,
    /// Renamed to `path` once complete. `None` for a pipe or a device.
    temporary: Option<NamedTempFile>,
}

impl AtomicFile {
    /// Prepares to write `path`. Call it before any long work, so that a bad path is found first.
    ///
    /// Errors do not name the path: the caller knows how its user spelled it.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        let existing = fs::metadata(path).ok();
        match &existing {
            Some(metadata) if metadata.is_dir() => {
                return Err(io::Error::new(io::ErrorKind::IsADirectory, "it is a folder"));
            }
            Some(metadata) if !metadata.is_file() => {
                return Ok(Self { path: path.to_owned(), temporary: None });
            }
            _ => {}
        }
        // Renaming onto a symbolic link would replace the link and not its target.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        // `tempfile` would make a private file, but a new output should follow the umask.
        let temporary = tempfile::Builder::new()
            .prefix(".vramsim")
            .make_in(path.parent().unwrap_or(&path), |path| File::create_new(path))
            .map_err(|error| io::Error::from(error.kind()))?;
        if let Some(metadata) = existing {
            temporary.as_file().set_permissions(metadata.permissions())?;
        }
        Ok(Self { path, temporary: Some(temporary) })
    }

    /// Replaces the file with what `contents` writes, which needs no buffering.
    pub fn write(self, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        let write_to = |file: &File| {
            let mut output = BufWriter::new(file);
            contents(&mut output).and_then(|()| output.flush())
        };
        let Some(temporary) = self.temporary else { return write_to(&File::create(&self.path)?) };
        write_to(temporary.as_file())?;
        temporary.as_file().sync_all()?;
        temporary.persist(&self.path)?;
        Ok(())
    }
}
