//! Who may connect, and what each may publish and read.
//!
//! [`AuthSettings`] names Mosquitto's password and ACL files, or an [`Authenticator`] and an
//! [`Authorizer`] of your own.

mod acl;
mod admitted;
pub(crate) mod hash;
mod lines;
pub(crate) mod passwords;
mod policy;
mod source;
mod turns;

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

pub use broker_core::access::{Authorizer, Identity, Permissions, Scope};
pub use mqtt_codec::{Filter, FilterBuf, Topic};

pub(crate) use self::acl::check_rule;
pub(crate) use self::policy::{Auth, Claim, Policy};
pub(crate) use self::source::Source;

/// How clients are checked. Start from the default, which lets this machine's clients do anything and
/// refuses all others, and give it to [`Broker::set_auth`](crate::Broker::set_auth).
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct AuthSettings {
    /// A file of users and their password hashes, in Mosquitto's format.
    pub password_file: Option<PathBuf>,
    /// A file of what each user may publish and read, in Mosquitto's format.
    pub acl_file: Option<PathBuf>,
    /// Whether a client may connect as nobody. With none, it may only while no passwords are
    /// checked, and only from this machine or with a certificate that its listener has verified.
    pub allow_anonymous: Option<bool>,
    /// Lets a user have only the client ids `USER` and `USER:ANYTHING`, and an anonymous client only
    /// `:ANYTHING`. Anybody may leave the choice to the broker.
    pub bind_client_ids: bool,
    /// Takes the place of the password file.
    pub authenticator: Option<Arc<dyn Authenticator>>,
    /// Takes the place of the ACL file.
    pub authorizer: Option<Arc<dyn Authorizer>>,
    /// Hrotti's users. Their passwords and topics each apply unless a field above has that job.
    pub(crate) listed: Option<Vec<ListedUser>>,
}

/// A user as Hrotti's file lists it.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct ListedUser {
    pub(crate) name: String,
    pub(crate) password: String,
    pub(crate) publishes: Vec<String>,
    pub(crate) reads: Vec<String>,
}

/// Checks passwords, for MQTT clients and for posts.
///
/// ```
/// use std::sync::Arc;
///
/// use broker_server::auth::{AuthSettings, Credentials, Verdict};
/// use broker_server::{Broker, MemoryPersistence, Settings};
///
/// # fn is_valid_token(_: &str, _: &[u8]) -> bool { false }
/// let mut auth = AuthSettings::default();
/// auth.authenticator = Some(Arc::new(|login: &Credentials| {
///     if is_valid_token(&login.user, &login.password) { Verdict::Accepted } else { Verdict::Refused }
/// }));
/// let broker = Broker::start(MemoryPersistence::new(), Settings::default())?;
/// broker.set_auth(&auth)?;
/// # Ok::<(), broker_server::Error>(())
/// ```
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

/// What a client says of itself. `Debug` hides the password.
#[derive(Clone)]
#[non_exhaustive]
pub struct Credentials {
    /// The user that it claims to be.
    pub user: String,
    /// Empty if it sent none.
    pub password: Vec<u8>,
    /// Empty for a post, and for a client that leaves the choice to the broker.
    pub client_id: String,
    /// Where it connects from.
    pub peer: SocketAddr,
}

/// What an [`Authenticator`] makes of a login.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The client is that user.
    Accepted,
    /// The user or the password is wrong.
    Refused,
    /// There is no telling now. The client is told that the broker is busy, and may try again.
    Unavailable,
}

impl AuthSettings {
    pub(crate) fn has_passwords(&self) -> bool {
        self.authenticator.is_some() || self.password_file.is_some() || self.listed.is_some()
    }

    pub(crate) fn has_rules(&self) -> bool {
        self.authorizer.is_some() || self.acl_file.is_some() || self.listed.is_some()
    }

    /// Whether any client at all may connect as nobody.
    pub(crate) fn allows_anonymous(&self) -> bool {
        self.allow_anonymous.unwrap_or(!self.has_passwords())
    }

    /// Whether other machines and other sites' pages may too.
    pub(crate) fn is_open(&self) -> bool {
        self.allow_anonymous == Some(true)
    }
}

impl fmt::Debug for AuthSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("AuthSettings").field("password_file", &self.password_file))
            .field("acl_file", &self.acl_file)
            .field("allow_anonymous", &self.allow_anonymous)
            .field("bind_client_ids", &self.bind_client_ids)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Credentials").field("user", &self.user))
            .field("client_id", &self.client_id)
            .field("peer", &self.peer)
            .finish_non_exhaustive()
    }
}
