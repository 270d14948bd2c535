//! Which folders a log takes, and which it leaves untouched.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use segment_store::{Error, Log, Options, Store};
use tempfile::TempDir;

use crate::rig::{A, ALL, fill, options, read, replay};

fn open(dir: &Path) -> Result<Log, Error> {
    Log::open(dir, Options::default())
}

fn closed_log() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let log = open(dir.path()).unwrap();
    fill(&log, A, 3);
    log.close().unwrap();
    dir
}

fn contents(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

/// The error from opening `dir`, which must change nothing.
fn refusal(dir: &Path) -> Error {
    let before = contents(dir);
    let error = open(dir).unwrap_err();
    assert_eq!(contents(dir), before);
    error
}

#[test]
fn a_folder_is_created_with_its_parents_and_locked_until_the_log_is_dropped() {
    let dir = tempfile::tempdir().unwrap();
    let nested = dir.path().join("a b/ü");
    let log = open(&nested).unwrap();
    assert!(matches!(open(&nested), Err(Error::Locked { path, .. }) if path == nested));
    drop(log);
    open(&nested).unwrap();
}

#[test]
fn somebody_elses_folder_is_refused() {
    for name in ["notes.txt", "1.mmm", "manifest.2"] {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(name), "mine").unwrap();
        assert!(
            matches!(refusal(dir.path()), Error::ForeignFile { path, .. } if path.ends_with(name))
        );
    }
}

#[test]
fn a_file_in_place_of_the_folder_is_refused_by_name() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert!(matches!(open(file.path()), Err(Error::Io { path, .. }) if path == file.path()));
}

#[test]
fn what_a_system_leaves_on_a_fresh_volume_is_no_obstacle() {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("lost+found")).unwrap();
    fs::write(dir.path().join(".DS_Store"), "").unwrap();
    open(dir.path()).unwrap();
}

#[test]
fn a_stray_file_neither_stops_a_log_nor_is_touched() {
    let dir = closed_log();
    fs::write(dir.path().join("000000000001.mmm.bak"), "mine").unwrap();
    let before = contents(dir.path());
    let log = open(dir.path()).unwrap();
    assert_eq!(replay(&log).intact(), [0, 1, 2]);
    log.close().unwrap();
    drop(log);
    assert_eq!(contents(dir.path()), before);
}

#[test]
fn a_newer_format_in_either_manifest_is_refused() {
    for copy in ["manifest.0", "manifest.1"] {
        let dir = closed_log();
        let mut newer = b"HOLDFMAN\x02\0\0\0".to_vec();
        newer.extend(crc32c::crc32c(&newer).to_le_bytes());
        fs::write(dir.path().join(copy), newer).unwrap();
        assert!(matches!(refusal(dir.path()), Error::NewerFormat { version: 2, .. }));
    }
}

#[test]
fn segments_without_any_manifest_are_refused_rather_than_cleared_away() {
    let dir = closed_log();
    fs::remove_file(dir.path().join("manifest.0")).unwrap();
    fs::write(dir.path().join("manifest.1"), "rubbish").unwrap();
    assert!(matches!(refusal(dir.path()), Error::ManifestLost { .. }));
}

#[test]
fn a_store_refuses_the_log_of_another_program() {
    let dir = closed_log();
    assert!(matches!(Store::open(dir.path(), Options::default()), Err(Error::NotAStore { .. })));
}

#[test]
fn the_unmapped_disk_has_the_same_files_as_the_real_one() {
    let dir = tempfile::tempdir().unwrap();
    fill(&Log::open(&dir, options(1000)).unwrap(), A, 20);
    let log = Log::open_on(segment_store::disk::OsDisk::UNMAPPED, &dir, options(1000)).unwrap();
    fill(&log, A, 20);
    assert_eq!(read(&log, &[A], ALL).intact(), Vec::from_iter(0..40));
}
