//! The `sealed` profile: compress, then AES-GCM. The plaintext is
//! `encoding and type length | id | place | type | encoded text`.
//!
//! Nothing is decompressed until the tag has been checked.

use super::encoding::{Encoded, Encoding};
use super::{Error, Header, Opened, Result};
use crate::fields::Fields;
use crate::gcm::{self, Gcm};
use crate::{Dictionary, MessageId, TextType};

/// The first byte: `sealed`, version 1.
pub(super) const FORMAT: u8 = 0xa1;
pub(super) const OVERHEAD_BYTES: usize = gcm::OVERHEAD_BYTES + 1 + 6 + 4;

const TYPE_LENGTH_BITS: u32 = 5;

pub(super) fn seal(gcm: &Gcm, header: &Header, encoded: &Encoded) -> Vec<u8> {
    let text_type = if header.text_type.is_default() { "" } else { header.text_type.as_str() };
    let layout = (encoded.encoding as u8) << TYPE_LENGTH_BITS | text_type.len() as u8;
    let fields: [&[u8]; _] =
        [&[layout], &header.id.to_bytes(), &header.place, text_type.as_bytes(), &encoded.bytes];
    gcm.seal(&fields.concat())
}

pub(super) fn open(gcm: &Gcm, envelope: &[u8], dictionary: Option<&Dictionary>) -> Result<Opened> {
    let plaintext = gcm.open(envelope).ok_or(Error::Damaged)?;
    let mut fields = Fields(&plaintext);
    let (encoding, header) = read_header(&mut fields).ok_or(Error::Malformed)?;
    Ok(Opened { header, text: encoding.decode(fields.rest(), dictionary)? })
}

fn read_header(fields: &mut Fields<'_>) -> Option<(Encoding, Header)> {
    let layout = fields.byte()?;
    let encoding = *Encoding::ALL.get(usize::from(layout >> TYPE_LENGTH_BITS))?;
    let id = MessageId::from_bytes(fields.array()?);
    let place = fields.array()?;
    let text_type = match layout & ((1 << TYPE_LENGTH_BITS) - 1) {
        0 => TextType::default(),
        bytes => fields.label(bytes)?,
    };
    Some((encoding, Header { id, text_type, place }))
}
