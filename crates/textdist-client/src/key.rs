//! The secret that the sender shares with one user. It is never used directly: each profile and
//! each direction works with a key derived from it.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use hkdf::Hkdf;
use sha2::Sha256;
use zeroize::Zeroizing;

const KEY_BYTES: usize = 32;
/// Far more than a key and its white space; stops `--key /dev/zero` from being read for ever.
const MAX_FILE_BYTES: u64 = 4096;

/// A 256-bit secret, written as 64 hexadecimal digits.
#[derive(Clone, PartialEq, Eq)]
pub struct Key(Zeroizing<[u8; KEY_BYTES]>);

/// Why a key could not be read. No variant quotes any of the key.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// The file could not be read.
    #[error("cannot read the key file {}: {cause}", path.display())]
    #[non_exhaustive]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The file holds something other than a key.
    #[error("{} is not a key file: it must hold the 64 hexadecimal digits that `textdist keygen` prints, and nothing else", path.display())]
    #[non_exhaustive]
    NotAKeyFile {
        /// The file.
        path: PathBuf,
    },
    /// The string is not 64 hexadecimal digits.
    #[error("a key is 64 hexadecimal digits")]
    NotAKey,
}

#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "delivery"), expect(dead_code, reason = "only delivery has controls"))]
pub(crate) enum Purpose {
    SealedText,
    PaperText,
    ControlToReceiver,
    ControlToSender,
}

impl Key {
    /// A new key from the operating system's random source.
    pub fn generate() -> Self {
        Self(Zeroizing::new(random()))
    }

    /// Reads a key file. White space and a byte order mark are ignored, so a file written by
    /// PowerShell or saved from Notepad works.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, KeyError> {
        let path = path.as_ref();
        let mut bytes = Zeroizing::new(Vec::new());
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes))
            .map_err(|cause| KeyError::Unreadable { path: path.into(), cause })?;
        let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
        text.parse().map_err(|_| KeyError::NotAKeyFile { path: path.into() })
    }

    /// The key as it is written in a key file.
    pub fn to_hex(&self) -> String {
        hex::encode(*self.0)
    }

    pub(crate) fn derive<const BYTES: usize>(&self, purpose: Purpose) -> Zeroizing<[u8; BYTES]> {
        let info = match purpose {
            Purpose::SealedText => "textdist 1 sealed",
            Purpose::PaperText => "textdist 1 paper",
            Purpose::ControlToReceiver => "textdist 1 to receiver",
            Purpose::ControlToSender => "textdist 1 to sender",
        };
        let mut derived = Zeroizing::new([0; BYTES]);
        Hkdf::<Sha256>::new(None, &*self.0)
            .expand(info.as_bytes(), &mut *derived)
            .expect("an AES key is within HKDF's output limit");
        derived
    }
}

impl From<[u8; KEY_BYTES]> for Key {
    fn from(bytes: [u8; KEY_BYTES]) -> Self {
        Self(Zeroizing::new(bytes))
    }
}

impl FromStr for Key {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let digits = Zeroizing::new(text.split_whitespace().collect::<String>());
        let mut key = Self::from([0; KEY_BYTES]);
        hex::decode_to_slice(&*digits, &mut *key.0).map_err(|_| KeyError::NotAKey)?;
        Ok(key)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// Random bytes from the operating system. Nothing here can be done safely without them.
pub(crate) fn random<const BYTES: usize>() -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).expect("the operating system has a random source");
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(contents: &[u8]) -> Result<Key, KeyError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, contents).unwrap();
        Key::read(&file)
    }

    #[test]
    fn a_key_file_reads_the_same_however_it_was_saved() {
        let key = Key::generate();
        let hex = key.to_hex();
        let powershell =
            format!("\u{feff}{hex}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let forms: [Vec<u8>; 5] = [
            hex.clone().into(),
            format!("\u{feff}{hex}\r\n\r\n").into(),
            format!("  {}\n", hex.to_uppercase()).into(),
            format!("{}\n{}\n", &hex[..32], &hex[32..]).into(),
            powershell,
        ];
        for form in forms {
            assert_eq!(read(&form).unwrap(), key);
        }
    }

    #[test]
    fn a_cut_or_empty_key_file_is_refused_without_being_repeated() {
        let hex = Key::generate().to_hex();
        for contents in ["", &hex[..62], &format!("{hex}00"), &format!("g{}", &hex[1..])] {
            let error = read(contents.as_bytes()).unwrap_err();
            assert!(matches!(error, KeyError::NotAKeyFile { .. }));
            assert!(!error.to_string().contains(&hex[8..24]));
        }
    }
}
