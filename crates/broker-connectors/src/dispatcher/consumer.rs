//! The HTTP client for one consumer. It reuses connections, follows no redirect and uses no proxy.

use std::error::Error;
use std::iter;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use broker_core::dispatch::{Answer, Dispatch};
use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::time::timeout;

use super::endpoint::{self, Endpoint, IDEMPOTENCY_KEY};
use super::{AckBy, BodyFormat, Dispatcher, reply, tls};
use crate::envelope::{self, Outgoing};

const MAX_REPLY_BYTES: usize = 64 << 10;
/// Consumers of later mmmq versions pick a handler by this header, and NACK a request without it.
const CONSUMER_ID: HeaderName = HeaderName::from_static("mmmq-consumer-id");
/// Shorter than the minute or so after which servers and firewalls drop an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) struct Consumer {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    endpoint: Endpoint,
    headers: HeaderMap,
    ack: AckBy,
    timeout: Duration,
    prefers_later_uri: AtomicBool,
}

pub(super) struct RequestBody {
    bytes: Bytes,
    idempotency_key: HeaderValue,
}

impl RequestBody {
    /// The size of the body for a message, without building it.
    pub(super) fn len_bytes(topic: &str, payload: &[u8]) -> usize {
        envelope::json_len(&Outgoing::new(topic, payload))
    }

    pub(super) fn new(bytes: Vec<u8>, idempotency_key: String) -> Self {
        let idempotency_key = idempotency_key.try_into().expect("a key is ASCII");
        Self { bytes: bytes.into(), idempotency_key }
    }

    /// The request of mmmq's protocol.
    pub(super) fn of_message(dispatch: Dispatch<'_>) -> Self {
        let message = Outgoing::new(dispatch.topic, dispatch.payload);
        // Sized exactly: a buffer that doubles would exceed the memory reserved for it.
        let mut body = Vec::with_capacity(envelope::json_len(&message));
        envelope::write_json(&mut body, &message);
        Self::new(body, dispatch.idempotency_key)
    }
}

impl Consumer {
    pub(super) fn new(dispatcher: &Dispatcher) -> Result<Self, String> {
        let (timeout, mut endpoint) = (dispatcher.timeout, dispatcher.url.parse::<Endpoint>()?);
        let ack = match dispatcher.ack {
            AckBy::Auto if dispatcher.is_mmmq() => AckBy::Body,
            AckBy::Auto => AckBy::Status,
            chosen => chosen,
        };
        if !dispatcher.is_mmmq() {
            endpoint.default_to_root();
        }
        let content_type = match dispatcher.format {
            BodyFormat::Json => "application/json",
            BodyFormat::Lines => "text/plain; charset=utf-8",
        };
        let mut headers = HeaderMap::new();
        for (name, value) in &dispatcher.headers {
            let (name, value) = endpoint::header(name, value)?;
            headers.try_append(name, value).map_err(|_| "it has too many headers")?;
        }
        if let Some(login) = endpoint.authorization.clone()
            && headers.insert(AUTHORIZATION, login).is_some()
        {
            return Err("it has both a user in its URL and an Authorization header".into());
        }
        for (name, default) in [
            (CONTENT_TYPE, content_type),
            (ACCEPT, "application/json, */*;q=0.1"),
            (USER_AGENT, concat!("Holdfast/", env!("CARGO_PKG_VERSION"))),
        ] {
            headers.entry(name).or_insert(HeaderValue::from_static(default));
        }
        if ack == AckBy::Body {
            let name = dispatcher.name.parse().map_err(|_| "its name cannot go in a header")?;
            headers.entry(CONSUMER_ID).or_insert(name);
        }

        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // hyper divides this among the host's addresses, so a dead one does not hide the others.
        tcp.set_connect_timeout(Some(timeout));
        let tls = tls::client_config(endpoint.is_tls(), dispatcher.ca.as_deref())?;
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(dispatcher.concurrency.get())
            .http1_title_case_headers(true)
            .build(HttpsConnector::from((tcp, tls)));
        Ok(Self { client, endpoint, headers, ack, timeout, prefers_later_uri: false.into() })
    }

    /// Posts a body. If the URL has no path and the consumer does not serve one of mmmq's two
    /// paths, tries the other at once and prefers it from then on.
    pub(super) async fn send(&self, body: RequestBody) -> Answer {
        let Endpoint { uri, later_uri, .. } = &self.endpoint;
        let Some(later_uri) = later_uri.as_ref().filter(|_| self.ack == AckBy::Body) else {
            return self.post(uri, &body).await.0;
        };
        let prefers_later = self.prefers_later_uri.load(Ordering::Relaxed);
        let (first, second) = if prefers_later { (later_uri, uri) } else { (uri, later_uri) };
        let is_unserved =
            |status| matches!(status, Some(StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED));
        match self.post(first, &body).await {
            (Answer::Failed(_), status) if is_unserved(status) => {}
            (answer, _) => return answer,
        }
        let (answer, status) = self.post(second, &body).await;
        if status.is_some() && !is_unserved(status) {
            self.prefers_later_uri.store(!prefers_later, Ordering::Relaxed);
        }
        answer
    }

    /// Also returns the reply's status, if a reply came.
    async fn post(&self, uri: &Uri, body: &RequestBody) -> (Answer, Option<StatusCode>) {
        let mut request = Request::new(Full::new(body.bytes.clone()));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = uri.clone();
        *request.headers_mut() = self.headers.clone();
        request.headers_mut().insert(IDEMPOTENCY_KEY, body.idempotency_key.clone());

        let (mut status, mut answer) = (None, None);
        let exchange = async {
            let response = self.client.request(request).await?;
            status = Some(response.status());
            answer = reply::of_head(self.ack, response.status(), response.headers());
            // The body is read even if the status decides, so that the connection can be reused.
            Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await
        };
        let reply_body = match timeout(self.timeout, exchange).await {
            Ok(Ok(body)) => Ok(body.to_bytes()),
            Ok(Err(error)) if status.is_some() => {
                Err(format!("cannot read the reply, of 64 KiB at most: {}", describe(&*error)))
            }
            Ok(Err(error)) => {
                Err(format!("no reply: {}", describe(error.source().unwrap_or(&*error))))
            }
            Err(_) => {
                Err(format!("no whole reply in {}", humantime::format_duration(self.timeout)))
            }
        };
        let of_body = || reply_body.map_or_else(Answer::Failed, |body| reply::of_body(&body));
        (answer.unwrap_or_else(of_body), status)
    }
}

fn describe(error: &(dyn Error + 'static)) -> String {
    let chain = iter::successors(Some(error), |&error| error.source());
    Vec::from_iter(chain.map(ToString::to_string)).join(": ")
}
