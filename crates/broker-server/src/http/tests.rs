//! Tests that need a fake clock or a mock peer. The others use real sockets.

use std::collections::BTreeSet;

use broker_core::{MemoryPersistence, Settings};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::*;

const POST: &str = "POST /messages HTTP/1.1\r\nContent-Type: application/json\r\n";
const HEALTH: &str = "GET /healthz HTTP/1.1\r\n\r\n";

struct Broker {
    engine: Engine,
    _threads: broker_runtime::engine::Threads,
}

fn start() -> Broker {
    let started = Engine::start(MemoryPersistence::new(), Settings::default(), None);
    started.map(|(engine, _threads)| Broker { engine, _threads }).unwrap()
}

/// Connects in memory to a port that behaves as if it listened on every interface.
fn connect(broker: &Broker, peer: &str, settings: &HttpSettings) -> (DuplexStream, JoinHandle<()>) {
    let (client, server) = duplex(4096);
    let (engine, address) = (&broker.engine, "0.0.0.0:8080".parse().unwrap());
    let port = PortState::new(&Frontend::for_engine(engine), &address, settings).unwrap();
    let shared = Shared::new(port.clone(), engine, &Connectors::new(engine.clone()).into());
    let (peer, work) = (SocketAddr::new(peer.parse().unwrap(), 1), Shutdown::default().work());
    let (permit, routes) = (
        port.permits.take(peer).unwrap(),
        Routes::new(Endpoint { port, target: Target::Broker(shared) }),
    );
    (client, tokio::spawn(connection::serve(server, peer, permit, routes, work)))
}

async fn answer(mut client: impl AsyncReadExt + Unpin) -> String {
    let mut answer = String::new();
    client.read_to_string(&mut answer).await.unwrap();
    answer
}

#[tokio::test(start_paused = true)]
async fn silent_slow_and_idle_clients_are_closed() {
    let broker = start();
    for (sent, status) in [
        ("".into(), ""),
        ("GET / HTTP/1.1\r\nHost:".into(), ""),
        (HEALTH.into(), "200"),
        (format!("{POST}Content-Length: 9\r\n\r\n{{"), "408"),
        (format!("{POST}Transfer-Encoding: chunked\r\n\r\n1\r\n{{\r\n"), "408"),
        // The client never reads, and the replies are more than the pipe holds.
        (HEALTH.repeat(100), "200"),
    ] {
        let (mut client, serving) = connect(&broker, "127.0.0.1", &HttpSettings::default());
        client.write_all(sent.as_bytes()).await.unwrap();
        let start = Instant::now();
        timeout(CLIENT_TIMEOUT * 2, serving).await.expect(&sent).unwrap();

        assert!(start.elapsed() >= CLIENT_TIMEOUT, "{sent:?}");
        assert_eq!(answer(client).await.split(' ').nth(1).unwrap_or(""), status, "{sent:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_may_take_long_on_a_slow_link_but_may_not_drip() {
    let broker = start();
    // A body of spaces that arrives whole gets 400, so the test waits for no real sync.
    for (bytes_per_second, status) in [(300, "HTTP/1.1 400"), (10, "HTTP/1.1 408")] {
        let (client, _serving) = connect(&broker, "127.0.0.1", &HttpSettings::default());
        let (reader, mut writer) = tokio::io::split(client);
        tokio::spawn(async move {
            writer.write_all(format!("{POST}Content-Length: 90000\r\n\r\n").as_bytes()).await?;
            for _ in 0..90_000 / bytes_per_second {
                sleep(Duration::from_secs(1)).await;
                writer.write_all(&vec![b' '; bytes_per_second]).await?;
            }
            std::io::Result::Ok(())
        });
        assert!(answer(reader).await.starts_with(status), "{bytes_per_second} bytes a second");
    }
}

#[tokio::test]
async fn posting_and_administration_are_opened_to_other_machines_each_by_itself() {
    let (broker, token_file) = (start(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&token_file, "word").unwrap();
    let closed = HttpSettings::default();
    let for_posts = HttpSettings { allow_anonymous: true, ..closed.clone() };
    let for_admin =
        HttpSettings { admin_token_file: Some(token_file.path().into()), ..closed.clone() };
    let body = r#"{"topic":{"name":"a"},"content":1}"#;
    for (route, host, statuses) in [
        ("POST /messages", "localhost", ["403", "200", "403"]),
        ("POST /mmmq/messages", "any.example", ["403", "200", "403"]),
        ("GET /readyz", "any.example", ["200", "200", "200"]),
        ("GET /servingz", "any.example", ["200", "200", "200"]),
        ("GET /metrics", "any.example", ["403", "403", "200"]),
        ("GET /api/v1/dead-letters", "localhost", ["403", "403", "200"]),
        ("DELETE /api/v1/dispatchers/a", "localhost", ["403", "403", "404"]),
        ("GET /api/v1/sign-in", "192.0.2.1:8080", ["403", "403", "200"]),
        ("GET /api/v1/sign-in", "any.example", ["403", "403", "403"]),
    ] {
        for (settings, status) in [&closed, &for_posts, &for_admin].into_iter().zip(statuses) {
            let (mut client, _serving) = connect(&broker, "192.0.2.7", settings);
            let request = format!(
                "{route} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\nAuthorization: Bearer word\r\n\
                 Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            );
            client.write_all(request.as_bytes()).await.unwrap();
            assert_eq!(
                answer(client).await.split(' ').nth(1),
                Some(status),
                "{route} {settings:?}"
            );
        }
    }
    assert_eq!(broker.engine.stats().posts_stored, 2);
}

/// The methods and replies are checked against the description through a real port.
#[tokio::test]
async fn the_description_has_exactly_the_paths_that_are_served() {
    let broker = start();
    let (mut client, _serving) = connect(&broker, "127.0.0.1", &HttpSettings::default());
    client.write_all(b"GET /api/v1/openapi.json HTTP/1.0\r\n\r\n").await.unwrap();
    client.shutdown().await.unwrap();
    let reply = answer(client).await;
    let description: serde_json::Value = reply.split_once("\r\n\r\n").unwrap().1.parse().unwrap();
    let described = description["paths"].as_object().unwrap().keys().cloned();
    let served = routes::routes(None)
        .map(|(_, (_, paths, _))| routes::path_of(&paths).to_owned())
        .chain(POST_PATHS.map(String::from));
    assert_eq!(BTreeSet::from_iter(described), BTreeSet::from_iter(served));
}
