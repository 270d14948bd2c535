//! Turns a text into the bytes that cross the link, and back. It needs no runtime and does no I/O.
//!
//! ```
//! use textdist_client::envelope::{Header, Sealer};
//! use textdist_client::{Key, Profile};
//!
//! let sealer = Sealer::new(&Key::generate(), "ship-7".parse()?, Profile::Sealed);
//! let envelope = sealer.seal(&Header::default(), "Return to port.".as_bytes())?;
//! assert_eq!(sealer.open(&envelope)?.text, b"Return to port.");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! `docs/reference/text-distribution-format.md` gives every byte, with test vectors.

mod encoding;
mod paper;
mod sealed;

use std::fmt;
use std::str::FromStr;

use crate::gcm::Gcm;
use crate::key::{Key, Purpose};
use crate::{Dictionary, DictionaryId, MAX_TEXT_BYTES, MessageId, TextType, UserName};
pub(crate) use encoding::Encoded;
use paper::Paper;

/// The most bytes that a `sealed` envelope adds to a text of the default type. Any other type also
/// adds the length of its name.
pub const SEALED_OVERHEAD_BYTES: usize = sealed::OVERHEAD_BYTES;

/// No envelope of either profile is longer than this.
pub const MAX_ENVELOPE_BYTES: usize = MAX_TEXT_BYTES + 4096;

/// How texts are protected. Both ends must be set to the same one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Profile {
    /// Compress, then AES-GCM. For real links.
    #[default]
    Sealed,
    /// The published pipeline: CRC32, AES-128-CTR, then gzip. It saves no bytes, and detects noise
    /// but not tampering.
    Paper,
}

/// What an envelope says about its text, besides who it is for.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// The message id.
    pub id: MessageId,
    /// The app's label.
    pub text_type: TextType,
    /// Where the text belongs in its recipient's stream. The delivery protocol sets it, to tell
    /// the next text from a replayed one; the envelope only carries it.
    pub place: [u8; 4],
}

/// The verified contents of an envelope.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Opened {
    /// The header as it was sealed.
    pub header: Header,
    /// The text as it was sealed.
    pub text: Vec<u8>,
}

/// Why a text could not be sealed, or an envelope opened.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text is, or would expand to, more than [`MAX_TEXT_BYTES`].
    #[error("the text is longer than the limit of 1 MiB")]
    TooLarge,
    /// The first bytes match no known envelope version.
    #[error("this is not an envelope, or its version is unknown")]
    UnknownFormat,
    /// The envelope is of the other profile.
    #[error("this is a `{found}` envelope, and only the other profile is accepted here")]
    WrongProfile {
        /// The envelope's profile.
        found: Profile,
    },
    /// The tag or checksum does not match.
    #[error("the envelope is damaged, or was sealed with another key or for someone else")]
    Damaged,
    /// A `paper` envelope is intact, but names another recipient.
    #[error("the envelope is for {0}")]
    WrongRecipient(UserName),
    /// The envelope is authentic, but was compressed with a dictionary that is not loaded.
    #[error("the envelope is intact, but needs dictionary {needed}, which is not the one loaded")]
    DictionaryMismatch {
        /// The dictionary that it was compressed with.
        needed: DictionaryId,
    },
    /// The envelope passes its check, but its contents are not laid out as they must be.
    #[error("the envelope passes its check, but its contents are malformed")]
    Malformed,
}

type Result<T, E = Error> = std::result::Result<T, E>;

/// Seals and opens the envelopes of one recipient.
pub struct Sealer {
    recipient: UserName,
    cipher: Cipher,
    dictionary: Option<Dictionary>,
}

enum Cipher {
    Sealed(Box<Gcm>),
    Paper(Paper),
}

impl Sealer {
    /// A sealer for texts to `recipient`, which accepts only envelopes of `profile`.
    pub fn new(key: &Key, recipient: UserName, profile: Profile) -> Self {
        let cipher = match profile {
            Profile::Sealed => Cipher::Sealed(Box::new(Gcm::new(
                key,
                Purpose::SealedText,
                sealed::FORMAT,
                &recipient,
            ))),
            Profile::Paper => Cipher::Paper(Paper::new(key)),
        };
        Self { recipient, cipher, dictionary: None }
    }

    /// Compresses with `dictionary` wherever that is smaller. `paper` has no use for one.
    #[must_use]
    pub fn with_dictionary(self, dictionary: Option<Dictionary>) -> Self {
        Self { dictionary, ..self }
    }

    /// The one profile that it seals and opens.
    pub fn profile(&self) -> Profile {
        match self.cipher {
            Cipher::Sealed(_) => Profile::Sealed,
            Cipher::Paper(_) => Profile::Paper,
        }
    }

    /// Seals `text` under a fresh random nonce. It fails only with [`Error::TooLarge`].
    pub fn seal(&self, header: &Header, text: &[u8]) -> Result<Vec<u8>, Error> {
        if text.len() > MAX_TEXT_BYTES {
            return Err(Error::TooLarge);
        }
        Ok(self.seal_with(header, text, || Encoded::smallest(text, self.dictionary.as_ref())))
    }

    /// Seals a text of checked length. `encode` compresses it, so that the caller can cache that.
    pub(crate) fn seal_with(
        &self,
        header: &Header,
        text: &[u8],
        encode: impl FnOnce() -> Encoded,
    ) -> Vec<u8> {
        match &self.cipher {
            Cipher::Sealed(gcm) => sealed::seal(gcm, header, &encode()),
            Cipher::Paper(paper) => paper.seal(&self.recipient, header, text),
        }
    }

    /// Verifies `envelope` and gives its contents. Time and memory are bounded by the 1 MiB limit,
    /// whatever the envelope holds.
    pub fn open(&self, envelope: &[u8]) -> Result<Opened, Error> {
        if envelope.len() > MAX_ENVELOPE_BYTES {
            return Err(Error::TooLarge);
        }
        let is_sealed = envelope.starts_with(&[sealed::FORMAT]);
        let is_paper = envelope.starts_with(&paper::GZIP_MAGIC);
        match &self.cipher {
            Cipher::Sealed(gcm) if is_sealed => {
                sealed::open(gcm, envelope, self.dictionary.as_ref())
            }
            Cipher::Paper(paper) if is_paper => paper.open(&self.recipient, envelope),
            _ if is_sealed => Err(Error::WrongProfile { found: Profile::Sealed }),
            _ if is_paper => Err(Error::WrongProfile { found: Profile::Paper }),
            _ => Err(Error::UnknownFormat),
        }
    }
}

impl fmt::Debug for Sealer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sealer").field("recipient", &self.recipient).finish_non_exhaustive()
    }
}

impl Header {
    /// The header of an envelope that stands alone, outside any stream.
    pub fn new(id: MessageId, text_type: TextType) -> Self {
        Self { id, text_type, place: [0; 4] }
    }
}

/// A profile's name was neither `sealed` nor `paper`.
#[derive(Debug, thiserror::Error)]
#[error("the profiles are `sealed` and `paper`")]
#[non_exhaustive]
pub struct UnknownProfile;

impl FromStr for Profile {
    type Err = UnknownProfile;

    fn from_str(name: &str) -> Result<Self, UnknownProfile> {
        match name {
            "sealed" => Ok(Self::Sealed),
            "paper" => Ok(Self::Paper),
            _ => Err(UnknownProfile),
        }
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sealed => "sealed",
            Self::Paper => "paper",
        })
    }
}
