//! The encodings of a `sealed` text, and the choice of the smallest.
//!
//! No one of them wins everywhere: brotli suits a page of prose, deflate over UTF-16 a few lines
//! of Chinese or Korean, a dictionary a bulletin, and none at all a three-word order.

use std::io::{Read, Write};

use brotli::enc::BrotliEncoderParams;
use flate2::{Compress, Compression, Decompress};

use super::{Error, Result};
use crate::{Dictionary, DictionaryId, MAX_TEXT_BYTES};

/// Longer texts get quality 9, since 11 takes seconds on a megabyte and saves a few percent.
const BEST_BROTLI_MAX_BYTES: usize = 64 << 10;
/// The first byte of a large-window stream (up to 1 GiB), which RFC 7932 does not allow.
const BROTLI_LARGE_WINDOW: u8 = 0x11;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Encoding {
    None = 0,
    Deflate = 1,
    Brotli = 2,
    DeflateUtf16 = 3,
    DictionaryDeflate = 4,
    DictionaryDeflateUtf16 = 5,
}

#[derive(Clone)]
pub(crate) struct Encoded {
    pub(super) encoding: Encoding,
    pub(super) bytes: Vec<u8>,
}

impl Encoded {
    /// Never longer than `text`. A tie goes to the simpler encoding.
    pub(crate) fn smallest(text: &[u8], dictionary: Option<&Dictionary>) -> Self {
        let encode =
            |encoding: Encoding| Some(Self { encoding, bytes: encoding.encode(text, dictionary)? });
        let candidates = Encoding::ALL.into_iter().filter_map(encode);
        candidates
            .min_by_key(|encoded| encoded.bytes.len())
            .expect("`Encoding::None` suits every text")
    }
}

impl Encoding {
    /// In the order of their codes.
    pub(super) const ALL: [Self; 6] = [
        Self::None,
        Self::Deflate,
        Self::Brotli,
        Self::DeflateUtf16,
        Self::DictionaryDeflate,
        Self::DictionaryDeflateUtf16,
    ];

    /// `None` where the encoding does not apply: it lacks its dictionary, or is UTF-16 for a text
    /// that is ASCII or not UTF-8.
    pub(super) fn encode(self, text: &[u8], dictionary: Option<&Dictionary>) -> Option<Vec<u8>> {
        let wide = || str::from_utf8(text).ok().filter(|text| !text.is_ascii()).map(to_utf16);
        Some(match self {
            Self::None => text.to_vec(),
            Self::Deflate => deflate(Vec::new(), text, &[]),
            Self::Brotli => brotli(text),
            Self::DeflateUtf16 => deflate(Vec::new(), &wide()?, &[]),
            Self::DictionaryDeflate => {
                deflate(dictionary?.id().0.into(), text, dictionary?.text().as_bytes())
            }
            Self::DictionaryDeflateUtf16 => {
                deflate(dictionary?.id().0.into(), &wide()?, &to_utf16(dictionary?.text()))
            }
        })
    }

    pub(super) fn decode(self, bytes: &[u8], dictionary: Option<&Dictionary>) -> Result<Vec<u8>> {
        let named_dictionary = || {
            let (&id, stream) = bytes.split_first_chunk().ok_or(Error::Malformed)?;
            match (dictionary, DictionaryId(id)) {
                (Some(loaded), needed) if loaded.id() == needed => Ok((stream, loaded.text())),
                (_, needed) => Err(Error::DictionaryMismatch { needed }),
            }
        };
        let text = match self {
            Self::None => bytes.to_vec(),
            Self::Deflate => inflate(bytes, &[], MAX_TEXT_BYTES)?,
            Self::Brotli if bytes.first() == Some(&BROTLI_LARGE_WINDOW) => {
                return Err(Error::Malformed);
            }
            Self::Brotli => {
                let decoder = brotli::Decompressor::new(bytes, 4096);
                read_at_most(decoder, MAX_TEXT_BYTES, Error::Malformed)?
            }
            Self::DeflateUtf16 => inflate_utf16(bytes, "")?,
            Self::DictionaryDeflate => {
                let (stream, preset) = named_dictionary()?;
                inflate(stream, preset.as_bytes(), MAX_TEXT_BYTES)?
            }
            Self::DictionaryDeflateUtf16 => {
                let (stream, preset) = named_dictionary()?;
                inflate_utf16(stream, preset)?
            }
        };
        if text.len() > MAX_TEXT_BYTES { Err(Error::TooLarge) } else { Ok(text) }
    }
}

/// Reads a decompressor to its end, but stops one byte past `limit`, against compression bombs.
pub(super) fn read_at_most(stream: impl Read, limit: usize, if_invalid: Error) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.take(limit as u64 + 1).read_to_end(&mut bytes).map_err(|_| if_invalid)?;
    if bytes.len() > limit { Err(Error::TooLarge) } else { Ok(bytes) }
}

/// Appends a raw deflate stream to `out`.
fn deflate(out: Vec<u8>, text: &[u8], preset: &[u8]) -> Vec<u8> {
    let mut state = Compress::new(Compression::best(), false);
    state.set_dictionary(preset).expect("a new raw stream takes any dictionary");
    // Given a raw deflate state, flate2's "zlib" adapters add no header.
    let mut encoder = flate2::write::ZlibEncoder::new_with_compress(out, state);
    encoder.write_all(text).and_then(|()| encoder.finish()).expect("writing to memory cannot fail")
}

fn inflate(stream: &[u8], preset: &[u8], limit: usize) -> Result<Vec<u8>> {
    let mut state = Decompress::new(false);
    state.set_dictionary(preset).expect("a new raw stream takes any dictionary");
    let decoder = flate2::bufread::ZlibDecoder::new_with_decompress(stream, state);
    read_at_most(decoder, limit, Error::Malformed)
}

fn inflate_utf16(stream: &[u8], preset: &str) -> Result<Vec<u8>> {
    let wide = inflate(stream, &to_utf16(preset), 2 * MAX_TEXT_BYTES)?;
    let text = encoding_rs::UTF_16BE.decode_without_bom_handling_and_without_replacement(&wide);
    Ok(text.ok_or(Error::Malformed)?.into_owned().into_bytes())
}

fn to_utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

fn brotli(mut text: &[u8]) -> Vec<u8> {
    let (quality, lgwin) = if text.len() <= BEST_BROTLI_MAX_BYTES { (11, 16) } else { (9, 20) };
    let params =
        BrotliEncoderParams { quality, lgwin, size_hint: text.len(), ..Default::default() };
    let mut out = Vec::new();
    brotli::BrotliCompress(&mut text, &mut out, &params).expect("writing to memory cannot fail");
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "北纬三十度附近海面有大风，请各船注意避让。𠮷";

    fn dictionary() -> Dictionary {
        Dictionary::from_phrases("附近海面有大风，请各船注意")
    }

    #[test]
    fn every_encoding_round_trips_and_refuses_a_cut_stream() {
        let dictionary = dictionary();
        for encoding in Encoding::ALL {
            let bytes = encoding.encode(TEXT.as_bytes(), Some(&dictionary)).unwrap();
            assert_eq!(encoding.decode(&bytes, Some(&dictionary)).unwrap(), TEXT.as_bytes());
            for length in (0..bytes.len()).filter(|_| encoding != Encoding::None) {
                let cut = encoding.decode(&bytes[..length], Some(&dictionary));
                assert_eq!(cut, Err(Error::Malformed), "{encoding:?} cut to {length}");
            }
        }
    }

    #[test]
    fn each_kind_of_text_gets_the_encoding_that_suits_it() {
        let lines = "明日上午六点起锚，航向东南，沿途注意渔船和浮标，每四小时向岸上报告一次船位、航速、风向和剩余燃油，\
                     如遇大雾或者风力超过七级，立即就近进港避风，等候下一步的通知。";
        let prose = "The following information is provided for the general public, although the \
                     government has not published the complete results of the investigation.";
        let chosen =
            |text: &str, dictionary| Encoded::smallest(text.as_bytes(), dictionary).encoding;
        assert_eq!(chosen("Hold.", None), Encoding::None);
        assert_eq!(chosen(prose, None), Encoding::Brotli);
        assert_eq!(chosen(lines, None), Encoding::DeflateUtf16);
        assert_eq!(chosen(TEXT, Some(&dictionary())), Encoding::DictionaryDeflateUtf16);
    }

    #[test]
    fn a_bomb_in_any_encoding_is_stopped_at_the_limit() {
        // Past the limit as UTF-8, though not as UTF-16.
        let (bomb, dictionary) = ("海".repeat(MAX_TEXT_BYTES / 3 + 1), dictionary());
        for encoding in Encoding::ALL {
            let bytes = encoding.encode(bomb.as_bytes(), Some(&dictionary)).unwrap();
            let decoded = encoding.decode(&bytes, Some(&dictionary));
            assert_eq!(decoded, Err(Error::TooLarge), "{encoding:?}");
        }
        assert_eq!(read_at_most(std::io::repeat(0), 100, Error::Malformed), Err(Error::TooLarge));
    }

    #[test]
    fn brotli_may_not_ask_for_a_window_past_the_standard() {
        let params =
            BrotliEncoderParams { quality: 2, large_window: true, lgwin: 25, ..Default::default() };
        let mut stream = Vec::new();
        brotli::BrotliCompress(&mut TEXT.as_bytes(), &mut stream, &params).unwrap();
        assert_eq!(Encoding::Brotli.decode(&stream, None), Err(Error::Malformed));
    }
}
