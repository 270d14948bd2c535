//! Who may connect, and what each may publish and read.
//!
//! [`AuthSettings`] names Mosquitto's password and ACL files, or an [`Authenticator`] and an
//! [`Authorizer`] of your own.

mod acl;
mod connected;
pub mod hash;
mod lines;
mod login_queue;
pub mod passwords;
mod policy;
mod source;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

pub use broker_core::access::{Authorizer, Identity, Permissions, Scope};
pub use mqtt_codec::{Filter, FilterBuf, Topic};

pub use self::acl::check_rule;
pub use self::lines::BadLine;
pub(crate) use self::policy::Claim;
pub use self::policy::{Auth, Policy};
pub(crate) use self::source::Source;

/// How clients are checked. Start from the default, which lets this machine's clients do anything and
/// refuses all others, and give it to `Broker::set_auth`.
#[derive(derive_more::Debug, Clone, Default)]
#[non_exhaustive]
pub struct AuthSettings {
    /// A file of users and their password hashes, in Mosquitto's format.
    pub password_file: Option<PathBuf>,
    /// A file of what each user may publish and read, in Mosquitto's format.
    pub acl_file: Option<PathBuf>,
    /// Whether anonymous clients may connect. With `None`, they may only while no passwords are
    /// checked, and only from this machine or with a certificate that the listener has verified.
    pub allow_anonymous: Option<bool>,
    /// Lets a user have only the client ids `USER` and `USER:ANYTHING`, and an anonymous client
    /// only `:ANYTHING`. An empty client id is always allowed.
    pub bind_client_ids: bool,
    /// Takes the place of the password file.
    #[debug(skip)]
    pub authenticator: Option<Arc<dyn Authenticator>>,
    /// Takes the place of the ACL file.
    #[debug(skip)]
    pub authorizer: Option<Arc<dyn Authorizer>>,
    /// The users from Hrotti's file. Their passwords apply unless `password_file` or `authenticator` is
    /// set, and their topics unless `acl_file` or `authorizer` is.
    #[debug(skip)]
    pub listed: Option<Vec<ListedUser>>,
}

/// A user as Hrotti's file lists it.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct ListedUser {
    /// The user's name.
    pub name: String,
    /// Its password, in the clear.
    pub password: String,
    /// The filters that it may publish to. Each must have passed [`check_rule`].
    pub publishes: Vec<String>,
    /// The filters that it may read, likewise.
    pub reads: Vec<String>,
}

/// Checks the passwords of MQTT clients and HTTP posts.
pub trait Authenticator: Send + Sync + 'static {
    /// Asked at each login that names a user. It may block: it runs on threads of its own, 16 at
    /// most. A panic counts as [`Verdict::Unavailable`].
    fn verify(&self, credentials: &Credentials) -> Verdict;
}

impl<F: Fn(&Credentials) -> Verdict + Send + Sync + 'static> Authenticator for F {
    fn verify(&self, credentials: &Credentials) -> Verdict {
        self(credentials)
    }
}

/// The user and password that a client sent. `Debug` hides the password.
#[derive(derive_more::Debug, Clone)]
#[non_exhaustive]
pub struct Credentials {
    /// The user that it claims to be.
    pub user: String,
    /// Empty if it sent none.
    #[debug(skip)]
    pub password: Vec<u8>,
    /// Empty for an HTTP post, and for a client that asks the broker to assign its id.
    pub client_id: String,
    /// Where it connects from.
    pub peer: SocketAddr,
}

/// An [`Authenticator`]'s answer to a login.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The client is that user.
    Accepted,
    /// The user or the password is wrong.
    Refused,
    /// The password cannot be checked now. The client is told that the broker is busy, and may try again.
    Unavailable,
}

impl AuthSettings {
    /// Whether passwords are checked.
    pub fn has_passwords(&self) -> bool {
        self.authenticator.is_some() || self.password_file.is_some() || self.listed.is_some()
    }

    /// Whether topics are restricted.
    pub fn has_rules(&self) -> bool {
        self.authorizer.is_some() || self.acl_file.is_some() || self.listed.is_some()
    }

    /// Whether anonymous clients are allowed at all.
    pub fn allows_anonymous(&self) -> bool {
        self.allow_anonymous.unwrap_or(!self.has_passwords())
    }

    /// Whether anonymous clients are allowed even from other machines and other sites' web pages.
    pub fn is_open(&self) -> bool {
        self.allow_anonymous == Some(true)
    }
}
