//! The `paper` profile: CRC32, then AES-128-CTR, then gzip, in the published order.
//!
//! The envelope is one gzip member holding `version | counter | ciphertext`, and the plaintext is
//! `CRC32 | id | place | recipient | type | text`, the CRC covering all that follows it.

use std::io::Write;

use ctr::cipher::{KeyIvInit, StreamCipher};
use flate2::Compression;
use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;
use zeroize::Zeroizing;

use super::encoding::read_at_most;
use super::{Error, Header, MAX_ENVELOPE_BYTES, Opened, Result};
use crate::fields::{Fields, prefixed};
use crate::key::{Key, Purpose, random};
use crate::{MAX_TEXT_BYTES, MessageId, UserName};

pub(super) const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const VERSION: u8 = 1;

/// The first counter block.
type Counter = [u8; 16];

pub(super) struct Paper {
    key: Zeroizing<[u8; 16]>,
}

impl Paper {
    pub(super) fn new(key: &Key) -> Self {
        Self { key: key.derive(Purpose::PaperText) }
    }

    pub(super) fn seal(&self, recipient: &UserName, header: &Header, text: &[u8]) -> Vec<u8> {
        let fields: [&[u8]; _] = [
            &header.id.to_bytes(),
            &header.place,
            &prefixed(recipient.as_str()),
            &prefixed(header.text_type.as_str()),
            text,
        ];
        let (checked, counter) = (fields.concat(), random());
        let mut body = [&crc32fast::hash(&checked).to_be_bytes(), &checked[..]].concat();
        self.apply_keystream(counter, &mut body);

        let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
        gzip.write_all(&[&[VERSION], &counter[..], &body].concat())
            .and_then(|()| gzip.finish())
            .expect("writing to memory cannot fail")
    }

    pub(super) fn open(&self, recipient: &UserName, envelope: &[u8]) -> Result<Opened> {
        let mut gzip = GzDecoder::new(envelope);
        let mut member = read_at_most(&mut gzip, MAX_ENVELOPE_BYTES, Error::Damaged)?;
        if !gzip.into_inner().is_empty() {
            return Err(Error::Damaged);
        }
        let Some((&mut [VERSION, counter @ ..], body)) = member.split_first_chunk_mut::<17>()
        else {
            return Err(Error::UnknownFormat);
        };
        self.apply_keystream(counter, body);

        let mut fields = Fields(body);
        if fields.array().map(u32::from_be_bytes) != Some(crc32fast::hash(fields.0)) {
            return Err(Error::Damaged);
        }
        let (named, header) = read_header(&mut fields).ok_or(Error::Malformed)?;
        match fields.rest() {
            _ if named != *recipient => Err(Error::WrongRecipient(named)),
            text if text.len() > MAX_TEXT_BYTES => Err(Error::TooLarge),
            text => Ok(Opened { header, text: text.to_vec() }),
        }
    }

    fn apply_keystream(&self, counter: Counter, body: &mut [u8]) {
        ctr::Ctr128BE::<aes::Aes128>::new((&*self.key).into(), &counter.into())
            .apply_keystream(body);
    }
}

fn read_header(fields: &mut Fields<'_>) -> Option<(UserName, Header)> {
    let id = MessageId::from_bytes(fields.array()?);
    let place = fields.array()?;
    let recipient = fields.prefixed()?;
    Some((recipient, Header { id, text_type: fields.prefixed()?, place }))
}
