//! MQTT over WebSocket: the opening handshake, and then the connection as a plain byte stream.
//!
//! MQTT ignores frame boundaries [MQTT-6.0.0-2], so a client's frames are streamed rather than
//! collected into messages. A frame's declared length reserves nothing, and an idle connection has
//! no buffer.

mod decoder;
mod stream;
#[cfg(test)]
mod tests;

use std::io;

use tokio_tungstenite::tungstenite::error::ProtocolError;
use tokio_tungstenite::tungstenite::handshake::server::{
    Callback, ErrorResponse, Request, Response, write_response,
};
use tokio_tungstenite::tungstenite::http::{HeaderMap, HeaderValue, StatusCode, header};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::{accept_hdr_async_with_config, tungstenite};

pub(crate) use self::stream::WebSocket;
use crate::framing::{Transport, close_with};

/// MQTT 3.1.1 and 5 use the first name [MQTT-6.0.0-4], and MQTT 3.1 the second.
const SUBPROTOCOLS: [&str; 2] = ["mqtt", "mqttv3.1"];

/// Answers a client's opening handshake. With a `path`, requests for any other are refused. `admit`
/// is shown the request's headers, and may give a reason to forbid it.
///
/// It has no timeout of its own.
pub(crate) async fn accept<T: Transport>(
    mut socket: T,
    path: Option<String>,
    admit: impl FnOnce(&HeaderMap) -> Result<(), String> + Unpin,
) -> io::Result<WebSocket<T>> {
    // Tungstenite does only the handshake, so it needs no read buffer. It refuses a request with
    // trailing bytes, so no frame can be lost inside it.
    let config = Some(WebSocketConfig::default().read_buffer_size(0));
    let handshake = accept_hdr_async_with_config(&mut socket, Endpoint { path, admit }, config);
    let (unsent, cause) = match handshake.await.map(drop) {
        Ok(()) => return Ok(WebSocket::new(socket)),
        Err(tungstenite::Error::Io(cause)) => return Err(cause),
        // Tungstenite has sent the endpoint's refusal.
        Err(tungstenite::Error::Http(response)) => {
            let reason = String::from_utf8_lossy(response.body().as_deref().unwrap_or_default());
            (Vec::new(), io::Error::other(reason))
        }
        Err(fault) => {
            let response = refusal_for(&fault);
            let reason = response.body().clone().unwrap_or_default();
            let mut bytes = Vec::new();
            write_response(&mut bytes, &response).map_err(io::Error::other)?;
            bytes.extend_from_slice(reason.as_bytes());
            let has_left =
                matches!(fault, tungstenite::Error::Protocol(ProtocolError::HandshakeIncomplete));
            let kind = if has_left { io::ErrorKind::UnexpectedEof } else { io::ErrorKind::Other };
            (bytes, io::Error::new(kind, reason))
        }
    };
    close_with(socket, &unsent).await;
    Err(cause)
}

/// The answer to a request that is no WebSocket handshake, as RFC 6455, section 4.2, describes it.
fn refusal_for(fault: &tungstenite::Error) -> ErrorResponse {
    let reason = match fault {
        tungstenite::Error::Protocol(
            ProtocolError::MissingConnectionUpgradeHeader
            | ProtocolError::MissingUpgradeWebSocketHeader,
        ) => "this port serves MQTT over WebSocket, and the request asks for no upgrade to that",
        tungstenite::Error::Protocol(ProtocolError::MissingSecWebSocketVersionHeader) => {
            "the Sec-WebSocket-Version must be 13"
        }
        tungstenite::Error::AttackAttempt | tungstenite::Error::Capacity(_) => {
            let reason = "the request is too long, or came in too many pieces";
            return refusal(StatusCode::BAD_REQUEST, reason.into());
        }
        _ => {
            let reason =
                format!("this port serves MQTT over WebSocket, and got no handshake: {fault}");
            return refusal(StatusCode::BAD_REQUEST, reason);
        }
    };
    let mut response = refusal(StatusCode::UPGRADE_REQUIRED, reason.into());
    let headers = response.headers_mut();
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade, close"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    headers.insert(header::SEC_WEBSOCKET_VERSION, HeaderValue::from_static("13"));
    response
}

/// Checks a well-formed request's path, origin and subprotocol.
struct Endpoint<F> {
    path: Option<String>,
    admit: F,
}

impl<F: FnOnce(&HeaderMap) -> Result<(), String>> Callback for Endpoint<F> {
    fn on_request(self, request: &Request, mut reply: Response) -> Result<Response, ErrorResponse> {
        let asked = request.uri().path();
        if self.path.is_some_and(|path| path != asked) {
            return Err(refusal(StatusCode::NOT_FOUND, format!("no listener has path {asked:?}")));
        }
        (self.admit)(request.headers()).map_err(|reason| refusal(StatusCode::FORBIDDEN, reason))?;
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
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}
