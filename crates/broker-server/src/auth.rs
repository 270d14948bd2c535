//! Who may connect, and what each may publish and read.
//!
//! [`AuthSettings`] names Mosquitto's password and ACL files, or an [`Authenticator`] and an
//! [`Authorizer`] of your own.
//!
//! ```
//! use std::sync::Arc;
//!
//! use broker_server::auth::{AuthSettings, Credentials, Verdict};
//! use broker_server::{Broker, MemoryPersistence, Settings};
//!
//! # fn is_valid_token(_: &str, _: &[u8]) -> bool { false }
//! let mut auth = AuthSettings::default();
//! auth.authenticator = Some(Arc::new(|login: &Credentials| {
//!     if is_valid_token(&login.user, &login.password) { Verdict::Accepted } else { Verdict::Refused }
//! }));
//! let broker = Broker::start(MemoryPersistence::new(), Settings::default())?;
//! broker.set_auth(&auth)?;
//! # Ok::<(), broker_server::Error>(())
//! ```

pub use broker_runtime::auth::{
    AuthSettings, Authenticator, Authorizer, Credentials, Filter, FilterBuf, Identity, Permissions,
    Scope, Topic, Verdict,
};
