//! The writer of output files.

use std::io::{self, ErrorKind};
use std::{fs, path::Path};

use vramsim_traces::{AtomicFile, Snapshot};

use crate::support::pickled;

fn replace(path: &Path) {
    AtomicFile::create(path).unwrap().write(|out| out.write_all(b"new")).unwrap();
}

#[test]
fn a_bad_path_is_refused_before_anything_is_written() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(AtomicFile::create(&folder).unwrap_err().to_string(), "it is a folder");
    let absent = AtomicFile::create(folder.path().join("absent/a")).unwrap_err();
    assert_eq!(absent.kind(), ErrorKind::NotFound);
}

#[test]
fn only_a_whole_write_replaces_the_file_and_none_leaves_another() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out");
    fs::write(&path, "old").unwrap();
    drop(AtomicFile::create(&path).unwrap());
    let fail = |out: &mut dyn io::Write| out.write_all(b"half").and(Err(io::Error::other("no")));
    assert!(AtomicFile::create(&path).unwrap().write(fail).is_err());
    assert_eq!(fs::read(&path).unwrap(), b"old");
    vramsim_traces::write_path(&Snapshot::default(), &path).unwrap();
    assert_eq!(fs::read(&path).unwrap(), pickled(&Snapshot::default()));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[cfg(unix)]
#[test]
fn a_link_and_a_private_mode_are_kept_and_a_new_file_follows_the_umask() {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempfile::tempdir().unwrap();
    let [private, link, new, plain] =
        ["private", "link", "new", "plain"].map(|name| folder.path().join(name));
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    fs::write(&plain, "").unwrap();
    fs::write(&private, "old").unwrap();
    fs::set_permissions(&private, fs::Permissions::from_mode(0o600)).unwrap();
    std::os::unix::fs::symlink(&private, &link).unwrap();
    replace(&link);
    assert!(link.is_symlink());
    replace(&new);
    assert_eq!(fs::read(&private).unwrap(), b"new");
    assert_eq!((mode(&private), mode(&new)), (0o600, mode(&plain)));
}

#[cfg(unix)]
#[test]
fn a_pipe_is_written_in_place() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| fs::read(&pipe).unwrap());
        replace(&pipe);
        assert_eq!(reader.join().unwrap(), b"new");
    });
    assert!(!pipe.is_file());
}
