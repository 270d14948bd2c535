//! The access rules in force: deciding a login by them, and replacing them.
//!
//! A login is decided with no lock held. It is then confirmed and given to the core under a read lock
//! on the rules, and a change of the rules disconnects clients under the write lock. So no connection
//! outlives the password, the certificate or the setting that let it in.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};
use std::{io, thread};

use broker_core::access::{Authorizer, Identity, Login, Refusal};
use mqtt_codec::Topic;
use parking_lot::{Mutex, RwLock};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Notify;
use tracing::warn;

use super::acl::Acl;
use super::connected::{Client, ConnectedClients, Connection, TrackedConnection};
use super::login_queue::{Check, LoginQueues};
use super::passwords::{Attempt, Passwords};
use super::{AuthSettings, Authenticator, Credentials, Source, Verdict};
use crate::Error;
use crate::engine::Engine;

/// Hashing gets half of the cores, so that a flood of logins cannot starve connected clients.
const MAX_HASHING_THREADS: usize = 8;
/// A custom authenticator mostly waits, for a database or another service.
const AUTHENTICATOR_THREADS: usize = 16;
/// How often to look for expired client certificates.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

/// A handle to a broker's rules.
#[derive(Clone)]
pub struct Auth(Arc<Shared>);

struct Shared {
    policy: RwLock<Arc<Policy>>,
    /// The engine that the rules are in force on, if there is one now. This lock is held through
    /// each change of the rules, so that changes build on each other.
    engine: Mutex<Option<Engine>>,
    connected: Arc<ConnectedClients>,
    hash_queues: Arc<LoginQueues>,
    authenticator_queues: Arc<LoginQueues>,
}

/// [`AuthSettings`] with their files read.
#[derive(Clone, Default)]
pub struct Policy {
    settings: AuthSettings,
    users: Option<Users>,
    authorizer: Option<Arc<dyn Authorizer>>,
    /// Some listener has `cert_as_user`, so no listener may trust an unverified user name.
    has_certified_users: bool,
}

#[derive(Clone)]
enum Users {
    Passwords(Arc<Passwords>),
    Custom(Arc<dyn Authenticator>),
}

/// Who a new connection is, or says that it is.
pub(crate) enum Claim {
    Nobody,
    Named(Credentials),
    /// The common name of a certificate that TLS has verified.
    Certified(Arc<str>),
    /// The listener has `cert_as_user`, and the certificate has no common name.
    Nameless,
}

/// A login, and the rules that it was decided by.
pub(crate) struct Decision {
    login: Login,
    policy: Arc<Policy>,
}

struct PasswordCheck {
    attempt: Attempt,
    password: Vec<u8>,
}

impl Check for PasswordCheck {
    fn is_cached(&self) -> bool {
        self.attempt.is_cached()
    }

    fn run(self) -> Verdict {
        if self.attempt.verify(&self.password) { Verdict::Accepted } else { Verdict::Refused }
    }
}

impl Decision {
    /// Whether `bind_client_ids` denies this login `client_id`. The separator is a colon since no
    /// name in a password file has one, so two users' ids never overlap.
    pub(crate) fn forbids(&self, client_id: &str) -> bool {
        let owner = match &self.login {
            Login::User(user) => &**user,
            Login::Anonymous => "",
            _ => return false,
        };
        let rest = client_id.strip_prefix(owner);
        let is_own = rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(':'));
        self.policy.settings.bind_client_ids && !is_own && !client_id.is_empty()
    }

    pub(crate) fn refuse(&mut self) {
        self.login = Login::Refused(Refusal::NotAuthorized);
    }
}

impl Policy {
    /// Reads the files that `settings` names.
    pub fn load(settings: &AuthSettings) -> Result<Self, Error> {
        let listed = settings.listed.as_deref();
        let users = match (&settings.authenticator, &settings.password_file) {
            (Some(custom), _) => Some(Users::Custom(custom.clone())),
            (None, Some(path)) => Some(Users::Passwords(Passwords::read(path)?.into())),
            (None, None) => {
                listed.map(|users| Users::Passwords(Passwords::of_listed(users).into()))
            }
        };
        let authorizer: Option<Arc<dyn Authorizer>> =
            match (&settings.authorizer, &settings.acl_file) {
                (Some(custom), _) => Some(custom.clone()),
                (None, Some(path)) => Some(Arc::new(Acl::read(path)?)),
                (None, None) => listed.map(|users| Arc::new(Acl::of_listed(users)) as _),
            };
        Ok(Self { settings: settings.clone(), users, authorizer, has_certified_users: false })
    }

    /// The login of a client that gave no user name, or one that nothing can verify.
    fn unverified_login(&self, source: &Source) -> Login {
        let is_open = self.settings.is_open();
        // Where a certificate is all that a client needs, another site's page would get in with the
        // browser's certificate.
        if source.is_other_site() && (!is_open || source.needs_certificate()) {
            Login::Refused(Refusal::OtherSite)
        } else if !self.settings.allows_anonymous() {
            Login::Refused(Refusal::NotAuthorized)
        } else if !is_open && !source.is_this_machine && !source.has_certificate() {
            Login::Refused(Refusal::OtherMachine)
        } else if self.takes_names_on_trust() {
            Login::Unchecked
        } else {
            Login::Anonymous
        }
    }

    fn takes_names_on_trust(&self) -> bool {
        self.users.is_none() && !self.has_certified_users
    }

    /// Why a connected client's address, certificate or origin would be refused now.
    fn reason_to_refuse(&self, Client { source, login, .. }: &Client) -> Option<String> {
        source.reason_to_refuse().or_else(|| match (login, self.unverified_login(source)) {
            (Login::Unchecked | Login::Anonymous, Login::Refused(why)) => Some(why.to_string()),
            _ => None,
        })
    }

    /// Whether a login that `old` allowed is no longer valid under these rules.
    fn revokes(&self, old: &Self, login: &Login) -> bool {
        match login {
            Login::Unchecked => !self.settings.allows_anonymous() || !self.takes_names_on_trust(),
            Login::Anonymous => !self.settings.allows_anonymous(),
            Login::User(user) => match (&old.users, &self.users) {
                (Some(Users::Passwords(old)), Some(Users::Passwords(new))) => {
                    old.hash(user).is_some_and(|hash| new.hash(user) != Some(hash))
                }
                (Some(Users::Passwords(old)), _) => old.hash(user).is_some(),
                (Some(Users::Custom(old)), Some(Users::Custom(new))) => !Arc::ptr_eq(old, new),
                (Some(Users::Custom(_)), _) => true,
                (None, _) => false,
            },
            _ => false,
        }
    }
}

impl Default for Auth {
    fn default() -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        Self(Arc::new(Shared {
            policy: RwLock::default(),
            engine: Mutex::default(),
            connected: Arc::default(),
            hash_queues: LoginQueues::new((cores / 2).clamp(1, MAX_HASHING_THREADS)),
            authenticator_queues: LoginQueues::new(AUTHENTICATOR_THREADS),
        }))
    }
}

impl Auth {
    /// Whether passwords are checked.
    pub fn has_passwords(&self) -> bool {
        self.0.policy.read().users.is_some()
    }

    /// Whether anonymous clients are allowed at all.
    pub fn allows_anonymous(&self) -> bool {
        self.0.policy.read().settings.allows_anonymous()
    }

    /// Names a setting that protects the broker now, and that `new` lacks.
    pub fn protection_dropped_by(&self, new: &AuthSettings) -> Option<&'static str> {
        let old = &self.0.policy.read().settings;
        let opens_by_default = new.allow_anonymous.is_none() && new.allows_anonymous();
        [
            ("password_file", old.has_passwords() && !new.has_passwords()),
            ("acl_file", old.has_rules() && !new.has_rules()),
            ("allow_anonymous = false", !old.allows_anonymous() && opens_by_default),
            ("bind_client_ids", old.bind_client_ids && !new.bind_client_ids),
        ]
        .into_iter()
        .find_map(|(key, is_missing)| is_missing.then_some(key))
    }

    /// Whether `user` may post to `topic` over HTTP, where there is no client id.
    pub fn may_publish(&self, user: Option<&str>, topic: Topic<'_>) -> bool {
        let authorizer = self.0.policy.read().authorizer.clone();
        authorizer
            .is_none_or(|rules| rules.permissions(&Identity::new(user, "")).may_publish(topic))
    }

    /// Checks the password of an HTTP post. With no passwords set, nobody is accepted.
    pub async fn verify(&self, user: &str, password: &[u8], peer: SocketAddr) -> Verdict {
        if !self.has_passwords() {
            return Verdict::Refused;
        }
        let (user, password, client_id) = (user.into(), password.into(), String::new());
        let claim = Claim::Named(Credentials { user, password, client_id, peer });
        loop {
            let decision = self.decide(&claim, &Source::of(peer)).await;
            match self.confirm(decision).map(|(login, _)| login) {
                Some(Login::User(_)) => return Verdict::Accepted,
                Some(Login::Refused(Refusal::Busy)) => return Verdict::Unavailable,
                Some(_) => return Verdict::Refused,
                None => {}
            }
        }
    }

    pub(crate) async fn decide(&self, claim: &Claim, source: &Source) -> Decision {
        let policy = self.0.policy.read().clone();
        if let Some(cause) = source.reason_to_refuse() {
            warn!(peer = %source.peer, %cause, "the listener does not take this client");
            return Decision { login: Login::Refused(Refusal::NotAuthorized), policy };
        }
        let login = match (claim, &policy.users) {
            (Claim::Certified(user), _) => Login::User(user.clone()),
            (Claim::Nameless, _) => Login::Refused(Refusal::BadCredentials),
            (Claim::Nobody, _) | (Claim::Named(_), None) => policy.unverified_login(source),
            (Claim::Named(credentials), Some(users)) => {
                match Box::pin(self.ask(users, credentials)).await {
                    Verdict::Accepted => Login::User(credentials.user.as_str().into()),
                    Verdict::Refused => Login::Refused(Refusal::BadCredentials),
                    Verdict::Unavailable => Login::Refused(Refusal::Busy),
                }
            }
        };
        Decision { login, policy }
    }

    /// The login, and a guard that keeps the rules from changing. None if they have changed since
    /// the decision, which must then be made again.
    pub(crate) fn confirm(&self, decision: Decision) -> Option<(Login, impl Sized + '_)> {
        let current = self.0.policy.read();
        Arc::ptr_eq(&current, &decision.policy).then_some((decision.login, current))
    }

    /// Gives a client to `engine`, on the calling worker. The caller holds the guard from `confirm`.
    pub(crate) fn serve(
        &self,
        engine: &Engine,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        source: Source,
        login: Login,
        first_bytes: Vec<u8>,
        is_link_lost: fn(&io::Error) -> bool,
    ) {
        let has_handshake = source.tls.is_some() || source.page.is_some();
        let depends_on_source = match login {
            Login::Unchecked | Login::Anonymous => has_handshake || !source.is_this_machine,
            Login::User(_) => has_handshake,
            _ => false,
        };
        let (id, connection) =
            engine.serve(stream, source.peer, login.clone(), first_bytes, is_link_lost);
        let _entry = depends_on_source.then(|| {
            self.0.connected.enter(Client {
                source,
                login,
                connection: Connection::Core(engine.clone(), id),
            })
        });
        tokio::spawn(TrackedConnection { _entry, connection });
    }

    /// Gives `engine` a client that a follower relays, on the calling worker.
    ///
    /// Unless `is_screened`, the follower has not checked the client's address, so that is done
    /// here. `is_link_lost` says whether an error came from the link between the nodes.
    pub fn serve_relayed(
        &self,
        engine: &Engine,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: SocketAddr,
        login: Login,
        is_screened: bool,
        is_link_lost: fn(&io::Error) -> bool,
    ) {
        if is_screened {
            tokio::spawn(engine.serve(stream, peer, login, Vec::new(), is_link_lost).1);
            return;
        }
        let (policy, source) = (self.0.policy.read(), Source::of(peer));
        let login = match (login, policy.unverified_login(&source)) {
            (Login::Unchecked, stricter) | (Login::Anonymous, stricter @ Login::Refused(_)) => {
                stricter
            }
            (login, _) => login,
        };
        self.serve(engine, stream, source, login, Vec::new(), is_link_lost);
    }

    /// Disconnects the clients whose certificates expire, for as long as it runs.
    pub(crate) async fn watch_expiry(self) {
        loop {
            tokio::time::sleep(EXPIRY_INTERVAL).await;
            self.0.connected.disconnect_expired(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        }
    }

    /// Disconnects the clients that their listeners would now turn away. Call it once a listener's
    /// TLS files or origins have changed. A login that is under way is decided again.
    pub fn review_sources(&self) {
        let _change_guard = self.0.engine.lock();
        let policy = Arc::new(self.policy());
        *self.0.policy.write() = policy.clone();
        self.0.connected.disconnect(|client| policy.reason_to_refuse(client));
    }

    async fn ask(&self, users: &Users, credentials: &Credentials) -> Verdict {
        let address = credentials.peer.ip();
        match users {
            Users::Custom(custom) => {
                let (custom, credentials) = (custom.clone(), credentials.clone());
                self.0
                    .authenticator_queues
                    .check(address, move || custom.verify(&credentials))
                    .await
            }
            Users::Passwords(passwords) => {
                let Credentials { user, password, .. } = credentials;
                let Some(attempt) = passwords.attempt(user, password) else {
                    return Verdict::Refused;
                };
                let check = PasswordCheck { attempt, password: password.clone() };
                self.0.hash_queues.check(address, check).await
            }
        }
    }

    /// Reads the files that `settings` names, and puts them in force, for connected clients too.
    /// After an error, nothing has changed.
    pub fn set(&self, settings: &AuthSettings) -> Result<(), Error> {
        let policy = Policy::load(settings)?;
        self.change(&self.0.engine.lock(), policy, None);
        Ok(())
    }

    /// Reads the files again. If one is bad, nothing changes.
    pub fn reload(&self) -> Result<(), Error> {
        let engine = self.0.engine.lock();
        self.change(&engine, Policy::load(&self.policy().settings)?, None);
        Ok(())
    }

    /// Notes that some listener takes users from certificates. From now on, a client whose user name
    /// nothing has verified is anonymous.
    pub fn expect_certified_users(&self) {
        let engine = self.0.engine.lock();
        self.change(&engine, Policy { has_certified_users: true, ..self.policy() }, None);
    }

    /// Disconnects every client of `user`. A login that is under way is decided again.
    pub fn disconnect(&self, user: &str) {
        let engine = self.0.engine.lock();
        self.change(&engine, self.policy(), Some(user));
    }

    /// Applies the rules, and later changes to them, to `engine` in place of any earlier engine.
    pub fn enforce_on(&self, engine: Option<Engine>) -> Result<(), Error> {
        let mut current = self.0.engine.lock();
        *current = engine;
        let authorizer = self.0.policy.read().authorizer.clone();
        current
            .as_ref()
            .map_or(Ok(()), |engine| engine.core(|core| core.set_authorizer(authorizer)))
    }

    /// Tracks a client that is relayed to the leader, and whose login has just been confirmed. The
    /// future resolves once the client must be disconnected.
    pub(crate) fn revocation(
        &self,
        source: Source,
        login: Login,
    ) -> impl Future<Output = ()> + use<> {
        let revoked = Arc::new(Notify::new());
        let entry = self.0.connected.enter(Client {
            source,
            login,
            connection: Connection::Relay(revoked.clone()),
        });
        async move {
            revoked.notified().await;
            drop(entry);
        }
    }

    fn policy(&self) -> Policy {
        Policy::clone(&self.0.policy.read())
    }

    /// Replaces the rules, and disconnects the clients that lose their logins. The caller holds the
    /// lock on `engine`.
    fn change(&self, engine: &Option<Engine>, mut new: Policy, banned_user: Option<&str>) {
        let old = self.0.policy.read().clone();
        new.has_certified_users |= old.has_certified_users;
        if let (Some(Users::Passwords(old)), Some(Users::Passwords(new))) =
            (&old.users, &mut new.users)
            && let Some(new) = Arc::get_mut(new)
        {
            new.inherit(old);
        }
        let new = Arc::new(new);
        let is_revoked = |login: &Login| {
            new.revokes(&old, login)
                || matches!(login, Login::User(user) if Some(&**user) == banned_user)
        };
        let mut current = self.0.policy.write();
        let enforce = |core: &mut broker_core::Broker| {
            // The rules change first, so that revoked clients' wills are checked by the new ones.
            core.set_authorizer(new.authorizer.clone());
            core.disconnect_logins(is_revoked);
        };
        // It fails only if the engine has stopped, which has closed its clients.
        let _ = engine.as_ref().map(|engine| engine.core(enforce));
        *current = new.clone();
        drop(current);
        self.0.connected.disconnect(|client| {
            match (&client.connection, is_revoked(&client.login)) {
                (Connection::Relay(_), true) => {
                    Some("the client's login is no longer valid".into())
                }
                // The core has closed it.
                (Connection::Core(..), true) => None,
                (_, false) => new.reason_to_refuse(client),
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use broker_core::{MemoryPersistence, Settings};
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    const CONNECT: &[u8] = b"\x10\x0c\0\x04MQTT\x04\x02\0\0\0\0";

    #[tokio::test]
    async fn an_older_follower_cannot_open_the_broker_to_other_machines() {
        let (engine, threads) =
            Engine::start(MemoryPersistence::new(), Settings::default(), None).unwrap();
        let auth = Auth::default();
        auth.enforce_on(Some(engine.clone())).unwrap();
        let set_auth = |settings| auth.set(&settings).unwrap();
        let relay = async |peer: &str, login| {
            let (mut client, stream) = duplex(64);
            auth.serve_relayed(&engine, stream, peer.parse().unwrap(), login, false, |_| false);
            client.write_all(CONNECT).await.unwrap();
            (client.read_u32().await.unwrap() as u8, client)
        };
        for (peer, login, code) in [
            ("192.0.2.7:1", Login::Unchecked, 5),
            ("[::ffff:192.0.2.7]:1", Login::Anonymous, 5),
            ("192.0.2.7:1", Login::User("alice".into()), 0),
            ("127.0.0.1:1", Login::Unchecked, 0),
            ("[::ffff:127.0.0.1]:1", Login::Anonymous, 0),
        ] {
            assert_eq!(relay(peer, login).await.0, code, "{peer}");
        }

        let open = AuthSettings { allow_anonymous: Some(true), ..AuthSettings::default() };
        set_auth(open);
        let (code, mut stranger) = relay("192.0.2.7:1", Login::Unchecked).await;
        assert_eq!(code, 0);
        set_auth(AuthSettings::default());
        let closed = tokio::time::timeout(Duration::from_secs(30), stranger.read_u8()).await;
        assert!(closed.unwrap().is_err());
        tokio::task::spawn_blocking(move || threads.stop(&engine)).await.unwrap().unwrap();
    }
}
