//! Stand-ins for a build without the `tls` feature. They are uninhabited, so no TLS code runs.

use std::io;
use std::sync::Arc;

use super::TlsFiles;
use crate::Error;

#[derive(Clone)]
pub(crate) enum Acceptor {}

pub(crate) enum TlsClient {}

impl Acceptor {
    pub(crate) fn load(files: TlsFiles) -> Result<Self, Error> {
        Err(Error::file(&files.cert, "this program was built without the tls feature"))
    }

    pub(crate) fn reload(&self, _: Option<TlsFiles>) -> Result<(), Error> {
        match *self {}
    }

    pub(crate) fn protection_dropped_by(&self, _: &TlsFiles) -> Option<&'static str> {
        match *self {}
    }
}

impl TlsClient {
    pub(crate) fn has_certificate(&self) -> bool {
        match *self {}
    }

    pub(crate) fn needs_certificate(&self) -> bool {
        match *self {}
    }

    pub(crate) fn common_name(&self) -> Option<Arc<str>> {
        match *self {}
    }

    pub(crate) fn valid_until_secs(&self) -> u64 {
        match *self {}
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        match *self {}
    }
}

pub(crate) fn explain(failure: &io::Error) -> String {
    failure.to_string()
}
