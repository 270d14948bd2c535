//! Dead letters in a file, as mmmq writes them: a JSON object on each line.

use std::fs::{self, File};
use std::io::{self, BufReader, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{self, Path, PathBuf};

use broker_runtime::Error;
use serde::de::IgnoredAny;
use tracing::warn;

use super::list::Entry;
use super::{DeadLetter, DeadLetterHandler, HandlerError};
use crate::dispatcher::check_name;
use crate::envelope;

const SCAN_BYTES: usize = 8 << 10;
/// How each [`Entry`] begins.
const LINE_OPENING: &[u8] = br#"{"id":"#;

/// A handler that appends to `DIR/dead-letters-NAME.json`, and syncs it.
///
/// The file is reopened for each batch, so it may be rotated.
#[derive(Debug)]
pub struct FileWriter {
    dir: PathBuf,
    path: PathBuf,
}

impl FileWriter {
    /// Creates `dir` if need be. `name` is of letters, digits, `.`, `_` and `-`.
    pub fn new(dir: impl AsRef<Path>, name: &str) -> Result<Self, Error> {
        let invalid = |reason| Error::invalid_dead_letter_queue(name, reason);
        check_name(name).map_err(invalid)?;
        let dir = dir.as_ref();
        let dir = path::absolute(dir)
            .and_then(|dir| create_dir(&dir).map(|()| dir))
            .map_err(|cause| invalid(format!("cannot create {}: {cause}", dir.display())))?;
        Ok(Self { path: dir.join(format!("dead-letters-{name}.json")), dir })
    }

    fn append(&self, lines: &[u8]) -> io::Result<()> {
        create_dir(&self.dir)?;
        let mut file = File::options().read(true).append(true).create(true).open(&self.path)?;
        // Another broker may be writing here too, and its unfinished line must not be cut off.
        file.lock()?;
        self.repair_last_line(&mut file)?;
        let length = file.metadata()?.len();
        // Undo a partial write, or on a full disk each retry would repeat the first lines.
        let written = file.write_all(lines).and_then(|()| file.sync_data());
        written.inspect_err(|_| drop(file.set_len(length)))?;
        File::open(&self.dir)?.sync_all()
    }

    /// Repairs a last line that has no newline. A half-written line of ours is cut off, since its
    /// letter is still queued. Any other, such as mmmq's, may be the only copy and gets a newline.
    fn repair_last_line(&self, file: &mut File) -> io::Result<()> {
        let length = file.metadata()?.len();
        let start = last_line_start(file, length)?;
        if start == length {
            return Ok(());
        }
        let mut opening = vec![0; (length - start).min(LINE_OPENING.len() as u64) as usize];
        file.read_exact_at(&mut opening, start)?;
        // A power cut can leave zeros in place of any bytes.
        let is_ours = opening
            .iter()
            .zip(LINE_OPENING)
            .all(|(found, expected)| [0, *expected].contains(found));
        file.seek(SeekFrom::Start(start))?;
        match serde_json::from_reader(BufReader::new(&*file)) {
            Err(error) if error.is_io() => Err(error.into()),
            Err(_) if is_ours => {
                warn!(file = ?self.path, bytes = length - start, "cutting off a half-written line");
                file.set_len(start)
            }
            Ok(IgnoredAny) | Err(_) => file.write_all(b"\n"),
        }
    }
}

impl DeadLetterHandler for FileWriter {
    fn handle(&mut self, letters: &[DeadLetter]) -> Result<(), HandlerError> {
        let entries = Vec::from_iter(letters.iter().map(Entry::from));
        let mut lines = Vec::with_capacity(envelope::json_len(&entries));
        for entry in &entries {
            let start = lines.len();
            envelope::write_json(&mut lines, entry);
            // A raw line break in JSON is always whitespace, so a space can replace it.
            let breaks = lines[start..].iter_mut().filter(|byte| matches!(byte, b'\n' | b'\r'));
            breaks.for_each(|byte| *byte = b' ');
            lines.push(b'\n');
        }
        let failed = |cause| format!("cannot write to {}: {cause}", self.path.display());
        Ok(self.append(&lines).map_err(failed)?)
    }
}

/// Creates `dir` and syncs each new folder's parent, so that a power cut cannot lose the path.
fn create_dir(dir: &Path) -> io::Result<()> {
    let missing = dir.ancestors().take_while(|folder| !folder.is_dir()).count();
    fs::create_dir_all(dir)?;
    dir.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())
}

fn last_line_start(file: &File, length: u64) -> io::Result<u64> {
    let (mut end, mut buffer) = (length, [0; SCAN_BYTES]);
    while end > 0 {
        let start = end.saturating_sub(SCAN_BYTES as u64);
        let chunk = &mut buffer[..(end - start) as usize];
        file.read_exact_at(chunk, start)?;
        if let Some(index) = chunk.iter().rposition(|byte| *byte == b'\n') {
            return Ok(start + index as u64 + 1);
        }
        end = start;
    }
    Ok(0)
}
