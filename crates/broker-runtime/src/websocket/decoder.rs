//! Decodes a client's WebSocket frames in place. The input may be split at any byte.
//!
//! Section numbers are those of RFC 6455.

use std::io::Cursor;

use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};

const MAX_HEADER_BYTES: usize = 14;
const MAX_CONTROL_BYTES: u64 = 125;

/// A frame that ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum FrameError {
    /// [MQTT-6.0.0-1]
    #[error("a WebSocket text frame, where MQTT needs binary frames")]
    Text,
    /// Section 5.1.
    #[error("an unmasked WebSocket frame")]
    Unmasked,
    /// Section 5.2; no extension is ever agreed.
    #[error("a WebSocket frame with reserved bits set")]
    ReservedBits,
    #[error("a WebSocket frame with a reserved opcode")]
    ReservedOpcode,
    /// Section 5.5.
    #[error("a WebSocket control frame that is fragmented or longer than 125 bytes")]
    BadControlFrame,
    /// Section 5.4.
    #[error("a WebSocket continuation frame with no message to continue")]
    StrayContinuation,
    #[error("a new WebSocket message inside a fragmented one")]
    UnfinishedMessage,
}

/// Why nothing more will be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Closed,
    Failed(FrameError),
}

impl End {
    pub(super) fn close_code(self) -> CloseCode {
        match self {
            Self::Closed => CloseCode::Normal,
            Self::Failed(FrameError::Text) => CloseCode::Unsupported,
            Self::Failed(_) => CloseCode::Protocol,
        }
    }
}

#[derive(Default)]
pub(super) struct Decoder {
    state: State,
    /// A message has begun, and its final frame has not.
    in_message: bool,
    /// Only the latest ping needs an answer (section 5.5.3), which bounds what a flood can queue.
    unanswered_ping: Option<Box<[u8]>>,
}

enum State {
    Header { bytes: [u8; MAX_HEADER_BYTES], len: u8 },
    Payload { kind: Kind, mask: [u8; 4], left: u64 },
    Ended(End),
}

enum Kind {
    Data,
    Ping(Vec<u8>),
    Pong,
    Close,
}

impl Default for State {
    fn default() -> Self {
        Self::Header { bytes: [0; MAX_HEADER_BYTES], len: 0 }
    }
}

impl Decoder {
    /// Decodes `input` in place: moves the payload to its front, and returns the payload's length.
    pub(super) fn decode(&mut self, input: &mut [u8]) -> usize {
        let (mut read, mut kept) = (0, 0);
        while read < input.len() {
            match &mut self.state {
                State::Header { bytes, len } => {
                    let had = usize::from(*len);
                    let added = (MAX_HEADER_BYTES - had).min(input.len() - read);
                    bytes[had..had + added].copy_from_slice(&input[read..read + added]);
                    *len += added as u8;
                    let mut cursor = Cursor::new(&bytes[..had + added]);
                    let next = match FrameHeader::parse(&mut cursor) {
                        Ok(None) => break,
                        Ok(Some((header, length))) => {
                            read += cursor.position() as usize - had;
                            self.begin_frame(&header, length)
                        }
                        // A reserved opcode is the only error that tungstenite's header parser returns.
                        Err(_) => Err(FrameError::ReservedOpcode),
                    };
                    self.state = next.unwrap_or_else(|error| State::Ended(End::Failed(error)));
                }
                State::Payload { kind, mask, left } => {
                    let count = (*left).min((input.len() - read) as u64) as usize;
                    let payload = read..read + count;
                    unmask(&mut input[payload.clone()], mask);
                    match kind {
                        Kind::Data => {
                            input.copy_within(payload, kept);
                            kept += count;
                        }
                        Kind::Ping(ping) => ping.extend_from_slice(&input[payload]),
                        Kind::Pong | Kind::Close => {}
                    }
                    read += count;
                    *left -= count as u64;
                }
                State::Ended(_) => break,
            }
            self.end_frame_if_complete();
        }
        kept
    }

    pub(super) fn end(&self) -> Option<End> {
        match self.state {
            State::Ended(end) => Some(end),
            _ => None,
        }
    }

    pub(super) fn take_ping(&mut self) -> Option<Box<[u8]>> {
        self.unanswered_ping.take()
    }

    fn begin_frame(&mut self, header: &FrameHeader, length: u64) -> Result<State, FrameError> {
        if header.rsv1 || header.rsv2 || header.rsv3 {
            return Err(FrameError::ReservedBits);
        }
        let mask = header.mask.ok_or(FrameError::Unmasked)?;
        let kind = match header.opcode {
            OpCode::Data(Data::Text) => Err(FrameError::Text),
            OpCode::Data(Data::Binary) if self.in_message => Err(FrameError::UnfinishedMessage),
            OpCode::Data(Data::Continue) if !self.in_message => Err(FrameError::StrayContinuation),
            OpCode::Data(Data::Binary | Data::Continue) => {
                self.in_message = !header.is_final;
                Ok(Kind::Data)
            }
            OpCode::Control(_) if !header.is_final || length > MAX_CONTROL_BYTES => {
                Err(FrameError::BadControlFrame)
            }
            OpCode::Control(Control::Ping) => Ok(Kind::Ping(Vec::new())),
            OpCode::Control(Control::Pong) => Ok(Kind::Pong),
            OpCode::Control(Control::Close) => Ok(Kind::Close),
            OpCode::Data(Data::Reserved(_)) | OpCode::Control(Control::Reserved(_)) => {
                Err(FrameError::ReservedOpcode)
            }
        }?;
        Ok(State::Payload { kind, mask, left: length })
    }

    fn end_frame_if_complete(&mut self) {
        let State::Payload { kind, left: 0, .. } = &mut self.state else { return };
        self.state = match kind {
            Kind::Close => State::Ended(End::Closed),
            Kind::Ping(ping) => {
                self.unanswered_ping = Some(std::mem::take(ping).into());
                State::default()
            }
            Kind::Data | Kind::Pong => State::default(),
        };
    }
}

/// Unmasks part of a payload, and rotates `mask` so that it lines up with the part that follows.
fn unmask(bytes: &mut [u8], mask: &mut [u8; 4]) {
    let (words, tail) = bytes.as_chunks_mut::<4>();
    let key = u32::from_ne_bytes(*mask);
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ key).to_ne_bytes();
    }
    for (byte, key) in tail.iter_mut().zip(*mask) {
        *byte ^= key;
    }
    mask.rotate_left(tail.len());
}
