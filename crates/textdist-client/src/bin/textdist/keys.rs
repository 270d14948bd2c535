//! Keeps a sender's users in step with a folder of `NAME.key` files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use textdist_client::{Key, Sender, UserName};
use tracing::{info, warn};

use crate::input;

pub(crate) struct KeyFolder {
    pub(crate) path: PathBuf,
    users: BTreeMap<UserName, Key>,
    /// What is wrong with the files that cannot be used.
    pub(crate) complaints: BTreeSet<String>,
}

impl KeyFolder {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, users: BTreeMap::new(), complaints: BTreeSet::new() }
    }

    /// Adds and revokes users. A bad file affects only its own user. If the folder cannot be read,
    /// nothing changes.
    pub(crate) async fn reload(&mut self, sender: &Sender) -> Result<()> {
        let (mut users, mut complaints) = (BTreeMap::new(), BTreeSet::new());
        for file in input::visible_files(&self.path)? {
            if file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("key")) {
                match read(&file) {
                    Ok((name, key)) => drop(users.insert(name, key)),
                    Err(error) => drop(complaints.insert(format!("{error:#}"))),
                }
            }
        }
        complaints.difference(&self.complaints).for_each(|complaint| warn!("{complaint}"));
        for name in self.users.keys().filter(|&name| !users.contains_key(name)) {
            sender.revoke(name).await?;
            info!(user = %name, "key revoked");
        }
        for (name, key) in users.iter().filter(|&(name, key)| self.users.get(name) != Some(key)) {
            sender.add_user(name, key).await?;
            info!(user = %name, "key loaded");
        }
        (self.users, self.complaints) = (users, complaints);
        Ok(())
    }
}

fn read(file: &Path) -> Result<(UserName, Key)> {
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    let name = stem.parse().with_context(|| format!("cannot use {file:?}"))?;
    Ok((name, Key::read(file)?))
}
