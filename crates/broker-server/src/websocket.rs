//! MQTT over WebSocket: the opening handshake, and then the connection as a plain byte stream.
//!
//! MQTT ignores frame boundaries [MQTT-6.0.0-2], so frames are streamed rather than collected
//! into messages. A frame's declared length reserves nothing, and an idle connection has no buffer.

mod decoder;
mod stream;
#[cfg(test)]
mod tests;

use std::io;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::tungstenite::handshake::server::{
    Callback, ErrorResponse, Request, Response,
};
use tokio_tungstenite::tungstenite::http::{HeaderValue, StatusCode, header};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::{accept_hdr_async_with_config, tungstenite};

pub(crate) use self::stream::WebSocket;

/// MQTT 3.1.1 and 5 use the first name [MQTT-6.0.0-4], and MQTT 3.1 the second.
const SUBPROTOCOLS: [&str; 2] = ["mqtt", "mqttv3.1"];

/// Answers a client's opening handshake. With a `path`, requests for any other are refused.
/// It has no timeout of its own.
pub(crate) async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
    socket: S,
    path: Option<String>,
) -> io::Result<WebSocket<S>> {
    // The library never reads a frame. It also refuses bytes that follow the request too early,
    // so none are left behind in it.
    let config = WebSocketConfig::default().read_buffer_size(0);
    match accept_hdr_async_with_config(socket, Endpoint { path }, Some(config)).await {
        Ok(upgraded) => Ok(WebSocket::new(upgraded.into_inner())),
        // The client was told the same, in this response.
        Err(tungstenite::Error::Http(response)) => {
            let reason = String::from_utf8_lossy(response.body().as_deref().unwrap_or_default());
            Err(io::Error::other(reason))
        }
        Err(tungstenite::Error::Io(cause)) => Err(cause),
        Err(cause) => Err(io::Error::other(cause)),
    }
}

/// Decides on a request. Any origin is accepted, since MQTT does not log in with cookies.
struct Endpoint {
    path: Option<String>,
}

impl Callback for Endpoint {
    fn on_request(self, request: &Request, mut reply: Response) -> Result<Response, ErrorResponse> {
        let asked = request.uri().path();
        if self.path.is_some_and(|path| path != asked) {
            return Err(refusal(StatusCode::NOT_FOUND, format!("no listener has path {asked:?}")));
        }
        let offers = request.headers().get_all(header::SEC_WEBSOCKET_PROTOCOL);
        if offers.iter().next().is_none() {
            return Ok(reply);
        }
        let lists = || offers.iter().map(|list| list.to_str().unwrap_or_default());
        let chosen = SUBPROTOCOLS
            .into_iter()
            .find(|name| {
                lists().flat_map(|list| list.split(',')).any(|offer| offer.trim() == *name)
            })
            .ok_or_else(|| {
                refusal(StatusCode::BAD_REQUEST, "the subprotocol must be mqtt or mqttv3.1".into())
            })?;
        let chosen = HeaderValue::from_static(chosen);
        reply.headers_mut().insert(header::SEC_WEBSOCKET_PROTOCOL, chosen);
        Ok(reply)
    }
}

fn refusal(status: StatusCode, reason: String) -> ErrorResponse {
    let length = reason.len();
    let mut response = ErrorResponse::new(Some(reason));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}
