//! Frames, the units on the wire. Each starts with a varint: a value times eight, plus its kind.

use bytes::{Buf, Bytes, BytesMut};
use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress};

use crate::Error;
use crate::item::{put_varint, take_varint};
use crate::model::{Decoder, Encoder, Model, Record};

/// The value is the length of what follows: records, through the model.
const RECORDS: u64 = 0;
/// The value is the length of what follows: the next bytes of a large message.
const PIECE: u64 = 1;
/// As `PIECE`, but a part of one DEFLATE stream.
const DEFLATED_PIECE: u64 = 2;
/// Asks for an `ACK`: at once if the value is 1, and otherwise soon.
const ASK: u64 = 3;
/// Answers as many `ASK`s as its value.
const ACK: u64 = 4;

/// A frame of records ends once it has this much, so that decoding one takes a few milliseconds.
const USUAL_RECORD_BYTES: usize = 16 << 10;
/// The most that a frame has, before or after it is decoded.
const MAX_FRAME_BYTES: usize = 256 << 10;
/// The most that a frame of records decodes to: the usual amount, and one record with the longest topic.
const MAX_RECORD_BYTES: usize = 128 << 10;
/// What a record counts for against those limits, besides its bytes.
const RECORD_OVERHEAD_BYTES: usize = 8;
/// After a piece that DEFLATE could not shrink, this many are sent as they are.
const PLAIN_PIECES: u32 = 15;

pub(crate) enum Frame {
    Records(Vec<Record>),
    Piece(Bytes),
    Ask { at_once: bool },
    Ack(u64),
}

#[derive(Default)]
pub(crate) struct FrameWriter {
    pub(crate) bytes: BytesMut,
    model: Option<Model>,
    deflate: Option<Compress>,
    plain_pieces: u32,
    /// The frame of records that is being written, and how many bytes have gone into it.
    open: Option<(Encoder, usize)>,
}

impl FrameWriter {
    /// The bytes written so far, with those of an unfinished frame.
    pub(crate) fn len_bytes(&self) -> usize {
        self.bytes.len() + self.open.as_ref().map_or(0, |(encoder, _)| encoder.len_bytes())
    }

    pub(crate) fn record(&mut self, record: &Record) {
        let (encoder, bytes) = self.open.get_or_insert_with(|| (Encoder::new(), 0));
        self.model.get_or_insert_with(Model::new).code(encoder, record, usize::MAX);
        *bytes += record.head.len() + record.body.len() + RECORD_OVERHEAD_BYTES;
        if *bytes >= USUAL_RECORD_BYTES {
            self.end_records();
        }
    }

    /// How much of the start of `piece` will take `room_bytes` or less. That is found by trial, since
    /// a file that turns from text to noise must not overfill the link.
    pub(crate) fn fitting_bytes(&self, piece: &[u8], room_bytes: usize) -> usize {
        let mut bytes = if self.plain_pieces > 0 { 0 } else { piece.len() };
        while bytes > room_bytes {
            let (mut trial, mut deflated) =
                (Compress::new(Compression::new(2), false), Vec::with_capacity(2 * bytes + 64));
            trial
                .compress_vec(&piece[..bytes], &mut deflated, FlushCompress::Sync)
                .expect("it is new");
            if deflated.len() <= room_bytes {
                return bytes;
            }
            bytes = bytes * room_bytes / deflated.len() * 15 / 16;
        }
        room_bytes
    }

    pub(crate) fn piece(&mut self, piece: &[u8]) {
        self.end_records();
        if let Some(left) = self.plain_pieces.checked_sub(1) {
            self.plain_pieces = left;
            return self.frame(PIECE, piece);
        }
        let deflate = self.deflate.get_or_insert_with(|| Compress::new(Compression::new(7), false));
        // More than DEFLATE ever needs, so one call takes it all.
        let mut deflated = Vec::with_capacity(2 * piece.len() + 64);
        deflate
            .compress_vec(piece, &mut deflated, FlushCompress::Sync)
            .expect("it is not finished");
        if deflated.len() >= piece.len() && piece.len() >= 256 {
            self.plain_pieces = PLAIN_PIECES;
        }
        self.frame(DEFLATED_PIECE, &deflated);
    }

    pub(crate) fn ask(&mut self, at_once: bool) {
        self.end_records();
        self.header(ASK, at_once.into());
    }

    pub(crate) fn ack(&mut self, count: u64) {
        self.end_records();
        self.header(ACK, count);
    }

    pub(crate) fn end_records(&mut self) {
        if let (Some((mut encoder, _)), Some(model)) = (self.open.take(), &mut self.model) {
            model.code(&mut encoder, &Record::default(), usize::MAX);
            self.frame(RECORDS, &encoder.finish());
        }
    }

    fn frame(&mut self, kind: u64, bytes: &[u8]) {
        self.header(kind, bytes.len() as u64);
        self.bytes.extend_from_slice(bytes);
    }

    fn header(&mut self, kind: u64, value: u64) {
        put_varint(&mut self.bytes, value << 3 | kind);
    }
}

#[derive(Default)]
pub(crate) struct FrameReader {
    pub(crate) bytes: BytesMut,
    model: Option<Model>,
    inflate: Option<Decompress>,
    decoded_bytes: usize,
}

impl FrameReader {
    /// Whether it has decoded so much since it last said so that other sockets should be polled.
    pub(crate) fn take_should_yield(&mut self) -> bool {
        self.decoded_bytes >= USUAL_RECORD_BYTES && std::mem::take(&mut self.decoded_bytes) > 0
    }

    /// The next frame, if all of it has come.
    pub(crate) fn next(&mut self) -> Result<Option<Frame>, Error> {
        let mut rest = &self.bytes[..];
        let Some(header) = take_varint(&mut rest) else {
            let is_endless = self.bytes.len() >= 10;
            return if is_endless { Err(Error::Malformed("an endless number")) } else { Ok(None) };
        };
        let (kind, value) = (header & 7, header >> 3);
        let length = if kind <= DEFLATED_PIECE { value } else { 0 };
        if length > MAX_FRAME_BYTES as u64 {
            return Err(Error::Malformed("a frame that is too long"));
        }
        if rest.len() < length as usize {
            return Ok(None);
        }
        self.bytes.advance(self.bytes.len() - rest.len());
        let bytes = self.bytes.split_to(length as usize);
        let too_long = Error::Malformed("a frame that is damaged or expands too far");
        Ok(Some(match kind {
            RECORDS => Frame::Records(self.records(&bytes).ok_or(too_long)?),
            // Copied, so that a piece that is kept does not keep the whole buffer.
            PIECE => Frame::Piece(Bytes::copy_from_slice(&bytes)),
            DEFLATED_PIECE => Frame::Piece(self.inflated(&bytes).ok_or(too_long)?),
            ASK => Frame::Ask { at_once: value == 1 },
            ACK => Frame::Ack(value),
            _ => return Err(Error::Malformed("a frame of an unknown kind")),
        }))
    }

    fn records(&mut self, bytes: &[u8]) -> Option<Vec<Record>> {
        let (model, mut decoder) = (self.model.get_or_insert_with(Model::new), Decoder::new(bytes));
        let (mut records, mut room) = (Vec::new(), MAX_RECORD_BYTES);
        loop {
            let record = model.code(&mut decoder, &Record::default(), room)?;
            if record.head.is_empty() {
                self.decoded_bytes += MAX_RECORD_BYTES - room;
                return Some(records);
            }
            room =
                room.checked_sub(record.head.len() + record.body.len() + RECORD_OVERHEAD_BYTES)?;
            records.push(record);
        }
    }

    fn inflated(&mut self, bytes: &[u8]) -> Option<Bytes> {
        let inflate = self.inflate.get_or_insert_with(|| Decompress::new(false));
        let (mut piece, before) = (Vec::with_capacity(MAX_FRAME_BYTES), inflate.total_in());
        inflate.decompress_vec(bytes, &mut piece, FlushDecompress::Sync).ok()?;
        let is_whole =
            inflate.total_in() - before == bytes.len() as u64 && piece.len() < MAX_FRAME_BYTES;
        is_whole.then(|| Bytes::copy_from_slice(&piece))
    }
}
