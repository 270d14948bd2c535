//! Where the cluster's bridge and dispatcher lead. Neither end is ever struck.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::body::Bytes;
use axum::routing::post;
use serde_json::Value;
use tempfile::TempDir;

use super::ledger::{self, CONSUMER, Ledger};
use crate::server::{self, Server};
use crate::workspace;

pub(super) struct Outlets {
    pub(super) shore: SocketAddr,
    consumer: TcpListener,
    _server: Server,
    _folder: TempDir,
}

impl Outlets {
    pub(super) fn start(program: &Path) -> Result<Self> {
        let (_folder, [shore]) = (workspace::scratch()?, server::free_addresses()?);
        let command = server::holdfast(program, _folder.path(), &[format!("tcp://{shore}")]);
        let _server = Server::start(command, _folder.path(), &[shore])?;
        Ok(Self { shore, consumer: TcpListener::bind("127.0.0.1:0")?, _server, _folder })
    }

    /// For each node's file.
    pub(super) fn settings(&self) -> Result<String> {
        let (shore, consumer, topic) = (self.shore, self.consumer.local_addr()?, ledger::topic(0));
        Ok(format!(
            "[[bridge]]\nname = 'shore'\nurl = 'tcp://{shore}'\nout = ['load/#']\nqos = 2\n\
             [[dispatcher]]\nname = 'consumer'\nurl = 'http://{consumer}'\nfilters = ['{topic}']\n\
             ack = 'status'\n"
        ))
    }

    /// Answers the dispatcher.
    pub(super) fn consume(
        &self,
        ledger: Arc<Ledger>,
    ) -> Result<impl Future<Output = Result<()>> + use<>> {
        let listener = self.consumer.try_clone()?;
        listener.set_nonblocking(true)?;
        let answer =
            async move |body: Bytes| ledger.note(take(&ledger, &body).context("the consumer"));
        let router = Router::new().route("/messages", post(answer));
        Ok(async { Ok(axum::serve(tokio::net::TcpListener::from_std(listener)?, router).await?) })
    }
}

fn take(ledger: &Ledger, body: &[u8]) -> Result<()> {
    let envelope: Value = serde_json::from_slice(body)?;
    let parts = envelope["topic"]["name"].as_str().zip(envelope["content"].as_str());
    let (topic, text) = parts.context("an envelope lacks its topic or its text")?;
    ledger.take(CONSUMER, topic, text)
}
