//! A broker's folder: damaged, inspected, kept small, and as an earlier release left it.

mod commands;
mod compaction;
mod damage;
mod driver;
mod fixture;
mod history;
mod large_state;
mod later_records;
mod survivors;
mod wear;
mod wire;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::process::Folder;

const VERIFY: &str = "store verify --data-dir data";
const DUMP: &str = "store dump --data-dir data";

/// The contents of a data folder, by name.
type Files = BTreeMap<String, Vec<u8>>;

fn read_files(dir: &Path) -> Files {
    let entries = fs::read_dir(dir).unwrap().map(Result::unwrap);
    entries
        .map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap()))
        .collect()
}

/// A working folder that has `files` in `data`.
fn unpack(files: &Files) -> Folder {
    let folder = Folder::new();
    files.iter().for_each(|(name, bytes)| folder.write(&format!("data/{name}"), bytes));
    folder
}

fn dump(folder: &Folder) -> Vec<Value> {
    let printed = folder.run(DUMP).succeeded().stdout;
    printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn find(bytes: &[u8], text: &str) -> Option<usize> {
    bytes.windows(text.len()).position(|window| window == text.as_bytes())
}
