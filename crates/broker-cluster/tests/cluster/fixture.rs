//! A node's folder as format 1 wrote it, which every later release must open.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use broker_core::Persistence;
use segment_store::Offset;

use crate::rig::{DIR, LOG, QUEUE, Rig, collect};

const BODIES: [&[u8]; 3] = [b"in the store", b"only in the Raft log", b"so is this"];

/// Where a path on the node's disk is kept.
fn kept(path: &Path) -> PathBuf {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cluster/format-1");
    fixture.join(path.strip_prefix(DIR).unwrap())
}

fn alone() -> Rig {
    let mut rig = Rig::new();
    rig.edit = Box::new(|config| config.peers.retain(|id, _| *id == 1));
    rig
}

#[test]
fn a_folder_of_format_1_opens_with_what_only_its_raft_log_holds() {
    let (mut rig, mut files) = (alone(), Vec::new());
    for dir in [DIR, LOG].map(Path::new) {
        let entries = fs::read_dir(kept(dir)).unwrap().map(Result::unwrap);
        let entries = entries.filter(|entry| entry.path().is_file());
        files.extend(
            entries.map(|file| (dir.join(file.file_name()), fs::read(file.path()).unwrap())),
        );
    }
    rig.restore(1, files);
    rig.start(1);
    let mut found = BTreeMap::new();
    rig.leader().1.read(&[QUEUE], Offset::ZERO..Offset::MAX, &mut collect(&mut found)).unwrap();
    assert_eq!(Vec::from_iter(found.into_values()), BODIES);
}

#[test]
#[ignore = "makes the fixture, if its folder is not there"]
fn generate() {
    fs::create_dir(kept(DIR.as_ref())).unwrap();
    fs::create_dir_all(kept(LOG.as_ref())).unwrap();
    let mut rig = alone();
    rig.start(1);
    rig.commit(&[BODIES[0].into()]);
    rig.stop(1);
    let store = rig.files(1, DIR);
    rig.start(1);
    BODIES[1..].iter().for_each(|body| rig.commit(&[body.to_vec()]));
    rig.cut_power(1);
    for (path, bytes) in [store, rig.files(1, LOG)].concat() {
        if path.extension().is_some() {
            fs::write(kept(&path), bytes).unwrap();
        }
    }
}
