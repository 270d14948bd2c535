//! MQTT inside binary WebSocket frames, which need not align with packets `[MQTT-6.0.0-2]`.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{ClientRequestBuilder, Message};
use tokio_tungstenite::{WebSocketStream, client_async_with_config};

use crate::transport::CHUNK_BYTES;
use crate::{Error, Options};

/// Room for the small packets that a broker may put in one frame with the largest.
const FRAME_SLACK_BYTES: usize = 8 << 20;

pub(crate) struct WebSocket<S> {
    frames: WebSocketStream<S>,
    unread: Bytes,
}

impl<S: AsyncRead + AsyncWrite + Unpin> WebSocket<S> {
    pub(crate) async fn connect(stream: S, options: &Options) -> Result<Self, Error> {
        let uri = options.url.to_string().parse::<http::Uri>();
        let uri = uri.map_err(|cause| Error::WebSocket(cause.into()))?;
        let request = ClientRequestBuilder::new(uri).with_sub_protocol("mqtt");
        let limit = Some(options.max_packet_bytes.saturating_add(FRAME_SLACK_BYTES));
        let config = WebSocketConfig::default()
            .read_buffer_size(4 * CHUNK_BYTES)
            .max_frame_size(limit)
            .max_message_size(limit);
        match client_async_with_config(request, stream, Some(config)).await {
            Ok((frames, _)) => Ok(Self { frames, unread: Bytes::new() }),
            Err(cause) => Err(Error::WebSocket(cause.into())),
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for WebSocket<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            match ready!(self.frames.poll_next_unpin(cx)).transpose().map_err(io::Error::other)? {
                Some(Message::Binary(bytes)) => self.unread = bytes,
                Some(Message::Text(_)) => {
                    // [MQTT-6.0.0-1]
                    return Poll::Ready(Err(io::Error::other("the broker sent a text frame")));
                }
                Some(Message::Close(_)) | None => return Poll::Ready(Ok(())),
                Some(_) => {}
            }
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for WebSocket<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.frames.poll_ready_unpin(cx)).map_err(io::Error::other)?;
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.frames.start_send_unpin(Message::binary(chunk.to_vec())).map_err(io::Error::other)?;
        Poll::Ready(Ok(chunk.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.frames.poll_flush_unpin(cx).map_err(io::Error::other)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.frames.poll_close_unpin(cx).map_err(io::Error::other)
    }
}
