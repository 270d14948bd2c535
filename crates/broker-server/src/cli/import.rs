//! The `import-mmmq` command.

use std::io::{self, Write};
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;

use super::{report, serve};
use crate::config::{Config, mmmq};
use crate::import::{Source, Summary};

#[derive(Args)]
pub(super) struct Options {
    /// mmmq's root-dir, which is only read
    source: PathBuf,

    /// Holdfast's data folder, new or not. No broker may be using it
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
}

pub(super) fn run(Options { source: root, data_dir }: Options) -> anyhow::Result<()> {
    let source = Source::open(&root)?;
    ensure!(
        !is_inside(&data_dir, &root)?,
        "the data folder {} lies in the source, which is left untouched; choose another",
        data_dir.display()
    );

    // The broker's real settings are not known here, so nothing may expire and no will be sent.
    let mut config = Config::default();
    config.storage.data_dir = data_dir;
    config.mqtt.retention = None;
    config.mqtt.will_grace = Duration::from_secs(u32::MAX.into());
    let broker = serve::start(&config)?;
    let mut warn = |line: std::fmt::Arguments<'_>| report("warning", line);
    let file = root.join("dispatchers.json");
    let listed = if file.exists() { mmmq::read_dispatchers(&file) } else { Ok(Vec::new()) };
    let listed = listed.unwrap_or_else(|error| {
        warn(format_args!("{:#}; its dispatchers are left out", anyhow::Error::from(error)));
        Vec::new()
    });
    let summary = source.import(&broker.engine, &listed, &mut warn);
    broker.stop()?;

    let Summary { topics, imported, imported_before, damaged, left_out, dispatchers } = summary?;
    let mut text = format!(
        "topics: {topics}\nmessages imported: {imported}\n\
         messages imported before: {imported_before}\ndamaged entries: {damaged}\n"
    );
    if !dispatchers.is_empty() {
        let names = Vec::from_iter(dispatchers).join(", ");
        text += &format!("checkpoints, each for a [[dispatcher]] of that name: {names}\n");
    }
    if !listed.is_empty() {
        let (count, file) = (listed.len(), file.display());
        text += &format!("dispatchers, which run with --dispatchers {file}: {count}\n");
    }
    io::stdout().write_all(text.as_bytes()).context("cannot print the summary")?;
    ensure!(left_out == 0, "{left_out} sound entries were left out, as the warnings say");
    Ok(())
}

/// Whether `path` is inside `root`, judged by its nearest ancestor that exists.
fn is_inside(path: &Path, root: &Path) -> io::Result<bool> {
    let root = root.canonicalize()?;
    let existing = path::absolute(path)?.ancestors().find_map(|folder| folder.canonicalize().ok());
    Ok(existing.is_some_and(|path| path.starts_with(root)))
}
