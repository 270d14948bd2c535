//! The calls of the `http` feature.

use std::net::SocketAddr;

use broker_runtime::Error;
use broker_runtime::listener::Address;

use super::Broker;
use crate::http::{HttpPort, HttpSettings};

impl Broker {
    /// Serves posting, the API and the health checks on `HOST:PORT`, and returns the bound address.
    pub fn listen_http(&self, address: &str, settings: &HttpSettings) -> Result<SocketAddr, Error> {
        Ok(self.open_http(&address.parse()?, settings)?.address())
    }

    pub(crate) fn open_http(
        &self,
        address: &Address,
        settings: &HttpSettings,
    ) -> Result<HttpPort, Error> {
        let Self { frontend, engine, connectors, .. } = self;
        let port = HttpPort::for_broker(frontend, engine, connectors, address, settings)?;
        self.http_ports.lock().push(port.clone());
        Ok(port)
    }
}
