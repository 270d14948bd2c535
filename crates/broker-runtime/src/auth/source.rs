//! Where a connection comes from: its address, its TLS certificate, and the web page that opened it.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::origin::{Listing, Page};
use crate::tls::TlsClient;

#[derive(Clone)]
pub(crate) struct Source {
    /// The client's address, which is the one in the PROXY header if there was one.
    pub(crate) peer: SocketAddr,
    /// Whether it came over loopback, and not through a proxy for another machine.
    pub(crate) is_this_machine: bool,
    pub(crate) tls: Option<Arc<TlsClient>>,
    pub(crate) page: Option<Arc<Page>>,
}

impl Source {
    /// A plain connection from `peer`.
    pub(crate) fn of(peer: SocketAddr) -> Self {
        let is_this_machine = peer.ip().to_canonical().is_loopback();
        Self { peer, is_this_machine, tls: None, page: None }
    }

    /// Whether the client is a cross-site web page that `origins` does not list. Such a page uses
    /// the user's machine and certificate without consent, so neither counts as a credential.
    pub(crate) fn is_other_site(&self) -> bool {
        self.page.as_ref().is_some_and(|page| page.listing() != Listing::Listed)
    }

    pub(super) fn has_certificate(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.has_certificate())
    }

    pub(super) fn needs_certificate(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.needs_certificate())
    }

    /// The Unix time after which the certificate must be checked again.
    pub(super) fn valid_until_secs(&self) -> u64 {
        self.tls.as_ref().map_or(u64::MAX, |tls| tls.valid_until_secs())
    }

    /// Why the listener would turn this connection away now, whoever its user is.
    pub(super) fn reason_to_refuse(&self) -> Option<String> {
        match &self.page {
            Some(page) if page.listing() == Listing::Excluded => Some(page.exclusion()),
            _ => self.tls.as_ref()?.check().err(),
        }
    }
}
