//! A preset dictionary: phrases that both ends hold, so that a text need only point at them.

mod training;

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};

/// What a file starts with, before the version of its format.
const MAGIC: &[u8] = b"TDD";
const VERSION: u8 = 1;
/// Deflate can point back no further than this.
const MAX_BYTES: usize = 32 << 10;

/// Phrases from past texts that make formulaic ones much smaller. Cloning is cheap.
///
/// It holds pieces of those texts in the clear, so keep it as private as they are.
#[derive(Clone)]
pub struct Dictionary {
    id: DictionaryId,
    text: Arc<str>,
}

/// Tells one dictionary from another: the first four bytes of the SHA-256 of its phrases.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DictionaryId(pub(crate) [u8; 4]);

/// Why a dictionary could not be made or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DictionaryError {
    /// The file could not be read.
    #[error("cannot read the dictionary {}: {cause}", path.display())]
    #[non_exhaustive]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The file is not a dictionary, or has been changed.
    #[error("{} is not a dictionary from `textdist train`, or was changed since: copy it as a binary file", path.display())]
    #[non_exhaustive]
    NotADictionary {
        /// The file.
        path: PathBuf,
    },
    /// The file has a version of the format that came after this release.
    #[error("{} is a dictionary of a newer release", path.display())]
    #[non_exhaustive]
    NewerFormat {
        /// The file.
        path: PathBuf,
    },
    /// No phrase occurs in two of the texts.
    #[error(
        "the texts share no phrases, so a dictionary would not help: give at least two, and more if you can"
    )]
    NothingShared,
    /// There is more than [`Dictionary::MAX_TRAINING_BYTES`] of text.
    #[error("there is more than 16 MiB of text to train on: give the most recent")]
    TooMuchText,
}

impl Dictionary {
    /// The most text that [`train`](Self::train) accepts.
    pub const MAX_TRAINING_BYTES: usize = 16 << 20;

    /// Makes a dictionary from the phrases that recur across `texts`. The same texts always give
    /// the same dictionary.
    pub fn train(texts: &[impl AsRef<str>]) -> Result<Self, DictionaryError> {
        let texts: Vec<&str> = texts.iter().map(AsRef::as_ref).collect();
        if texts.iter().map(|text| text.len()).sum::<usize>() > Self::MAX_TRAINING_BYTES {
            return Err(DictionaryError::TooMuchText);
        }
        match training::recurring_phrases(&texts, MAX_BYTES).as_str() {
            "" => Err(DictionaryError::NothingShared),
            phrases => Ok(Self::from_phrases(phrases)),
        }
    }

    /// Reads a file that holds what [`to_bytes`](Self::to_bytes) gave.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, DictionaryError> {
        let path = path.as_ref();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(2 * MAX_BYTES as u64).read_to_end(&mut bytes))
            .map_err(|cause| DictionaryError::Unreadable { path: path.into(), cause })?;
        Self::from_bytes(&bytes).ok_or_else(|| match bytes.strip_prefix(MAGIC) {
            Some(&[version, ..]) if version > VERSION => {
                DictionaryError::NewerFormat { path: path.into() }
            }
            _ => DictionaryError::NotADictionary { path: path.into() },
        })
    }

    /// The inverse of [`to_bytes`](Self::to_bytes), or `None` if the bytes were changed.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&id, phrases) =
            bytes.strip_prefix(MAGIC)?.strip_prefix(&[VERSION])?.split_first_chunk()?;
        let dictionary = Self::from_phrases(str::from_utf8(phrases).ok()?);
        (phrases.len() <= MAX_BYTES && dictionary.id.0 == id).then_some(dictionary)
    }

    /// The contents of a dictionary file.
    pub fn to_bytes(&self) -> Vec<u8> {
        [MAGIC, &[VERSION], &self.id.0, self.text.as_bytes()].concat()
    }

    /// The id that envelopes and control messages name it by.
    pub fn id(&self) -> DictionaryId {
        self.id
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    pub(crate) fn from_phrases(phrases: &str) -> Self {
        let [a, b, c, d, ..]: [u8; 32] = Sha256::digest(phrases).into();
        Self { id: DictionaryId([a, b, c, d]), text: phrases.into() }
    }
}

impl fmt::Debug for Dictionary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Dictionary({}, {} bytes)", self.id, self.text.len())
    }
}

impl fmt::Display for DictionaryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}
