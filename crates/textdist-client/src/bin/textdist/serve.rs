//! `serve`: the sender, its key folder and its HTTP port.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use textdist_client::Sender;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::keys::KeyFolder;
use crate::link::Link;
use crate::{input, page};

const KEY_RELOAD: Duration = Duration::from_secs(1);
/// How long a client has to send a request's headers. It closes idle connections too.
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// Well under the usual limit on open files, since the outbox needs some too.
const MAX_CONNECTIONS: usize = 128;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A folder with a NAME.key for each user, watched for changes
    #[arg(long, value_name = "DIR")]
    keys: PathBuf,
    /// Where to keep the outbox
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// Where to serve the results page, and `send`, `status` and `cancel`
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8090")]
    http: String,
    /// A file with a token that every HTTP client must give; it lets other machines in
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    #[command(flatten)]
    link: Link,
}

pub(crate) async fn run(options: Options) -> Result<()> {
    let settings = options.link.settings()?;
    let token = options.token_file.as_deref().map(input::token).transpose()?;
    let sender = Sender::start(&settings, &options.state)?;
    let mut keys = KeyFolder::new(options.keys);
    keys.reload(&sender).await?;
    let keys = Arc::new(Mutex::new(keys));

    let listener = TcpListener::bind(&options.http).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", options.http))?;
    let address = listener.local_addr()?;
    if token.is_none() && !address.ip().is_loopback() {
        warn!("other machines are refused until --token-file is given");
    }
    info!(url = %format_args!("http://{address}"), "listening");

    let routes = page::routes(sender.clone(), Arc::clone(&keys), token.as_deref());
    tokio::select! {
        stop = crate::stop_requested() => stop?,
        error = sender.stopped() => return Err(error.into()),
        () = watch_keys(&keys, &sender) => {}
        () = accept(listener, routes) => {}
    }
    Ok(sender.close().await?)
}

async fn watch_keys(keys: &Mutex<KeyFolder>, sender: &Sender) {
    let mut was_failing = false;
    loop {
        sleep(KEY_RELOAD).await;
        let outcome = keys.lock().await.reload(sender).await;
        if let (Err(error), false) = (&outcome, was_failing) {
            warn!("keeping the keys as they were: {error:#}");
        }
        was_failing = outcome.is_err();
    }
}

async fn accept(listener: TcpListener, routes: Router) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = Arc::clone(&permits).acquire_owned().await {
        let Ok((socket, peer)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        let service = TowerToHyperService::new(routes.clone().layer(Extension::<SocketAddr>(peer)));
        tokio::spawn(async move {
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
            // An error here is the client's, and ends its connection alone.
            let _ = http.serve_connection(TokioIo::new(socket), service).await;
            drop(permit);
        });
    }
}
