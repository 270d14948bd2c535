//! The passwords and ACLs of a fleet in which each device may use only its own topics.

use std::fmt::Write as _;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::load::{PASSWORD, Shape, Workload};

/// Far more than connect, as in a real fleet.
const SITES: usize = 10_000;

/// Writes the files, and returns the configuration that names them.
pub(super) fn configure(holdfast: &Path, folder: &Path) -> Result<PathBuf> {
    let (hash, fleet) = (hash(holdfast, folder)?, Workload::new(Shape::Pairs(SITES), 1, 0, 0));
    let (mut passwords, mut acl) = (String::new(), String::from("pattern readwrite status/%u\n"));
    for site in 0..SITES {
        for (user, right) in
            [(fleet.publisher_id(site), "write"), (fleet.subscriber_id(site), "read")]
        {
            writeln!(passwords, "{user}:{hash}")?;
            writeln!(acl, "user {user}\ntopic {right} {}/site/{site}/#", fleet.fleet)?;
            writeln!(acl, "topic deny {}/site/{site}/keys\ntopic read firmware/+", fleet.fleet)?;
        }
    }
    fs::write(folder.join("passwords"), passwords)?;
    fs::write(folder.join("acl"), acl)?;
    let config = folder.join("holdfast.toml");
    fs::write(&config, "[auth]\npassword_file = 'passwords'\nacl_file = 'acl'\n")?;
    Ok(config)
}

/// A hash does not depend on its user, so one serves them all.
fn hash(holdfast: &Path, folder: &Path) -> Result<String> {
    let (typed, file) = (folder.join("typed"), folder.join("passwords"));
    fs::write(&typed, PASSWORD)?;
    let mut passwd = Command::new(holdfast);
    let output =
        passwd.arg("passwd").arg(&file).arg("user").stdin(fs::File::open(typed)?).output()?;
    ensure!(output.status.success(), "passwd: {}", String::from_utf8_lossy(&output.stderr));
    let line = fs::read_to_string(file)?;
    Ok(line.trim().strip_prefix("user:").context("passwd wrote no line for the user")?.into())
}
