//! The server's side of TLS.
