//! Dispatchers that match none of the benchmark's messages, to measure what they cost those messages.

use std::fmt::Write as _;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::server;

/// Writes a configuration with `count` dispatchers, and returns its path. Each filter and pattern
/// agrees with the benchmark's topics in part, so that none is ruled out by its first letter.
pub(super) fn configure(folder: &Path, count: usize) -> Result<PathBuf> {
    let [consumer] = server::free_addresses()?;
    let mut settings = String::new();
    for n in 0..count {
        let wanted = match n % 3 {
            0 => format!("filters = ['+/site/+/alarm-{n}']"),
            1 => format!("patterns = ['*/site/{n}/alarm']"),
            _ => format!("patterns = ['**/alarm-{n}/*']"),
        };
        writeln!(settings, "[[dispatcher]]\nname = 'd{n}'\nurl = 'http://{consumer}'\n{wanted}")?;
    }
    let config = folder.join("holdfast.toml");
    fs::write(&config, settings)?;
    Ok(config)
}
