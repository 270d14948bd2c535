//! The AES-256-GCM frame that `sealed` envelopes and control messages share:
//! `format byte | nonce | ciphertext | tag`, with the format byte and the user's name as
//! associated data.

use aes_gcm::aead::{Aead, Payload};
use aes_gcm::{Aes256Gcm, KeyInit};

use crate::UserName;
use crate::key::{Key, Purpose, random};

type Nonce = [u8; 12];

/// What a frame adds to its plaintext.
pub(crate) const OVERHEAD_BYTES: usize = 1 + size_of::<Nonce>() + 16;

pub(crate) struct Gcm {
    cipher: Aes256Gcm,
    /// The format byte, then the name.
    associated: Vec<u8>,
}

impl Gcm {
    pub(crate) fn new(key: &Key, purpose: Purpose, format: u8, user: &UserName) -> Self {
        Self {
            cipher: Aes256Gcm::new((&*key.derive::<32>(purpose)).into()),
            associated: [&[format], user.as_str().as_bytes()].concat(),
        }
    }

    pub(crate) fn seal(&self, plaintext: &[u8]) -> Vec<u8> {
        let nonce: Nonce = random();
        let payload = Payload { msg: plaintext, aad: &self.associated };
        let sealed = self.cipher.encrypt(&nonce.into(), payload).expect("far below GCM's 64 GiB");
        [&self.associated[..1], &nonce, &sealed].concat()
    }

    /// The plaintext, if `frame` was sealed with this key, format and name and not changed since.
    pub(crate) fn open(&self, frame: &[u8]) -> Option<Vec<u8>> {
        let (nonce, sealed): (&Nonce, _) =
            frame.strip_prefix(&self.associated[..1])?.split_first_chunk()?;
        self.cipher.decrypt(nonce.into(), Payload { msg: sealed, aad: &self.associated }).ok()
    }
}
