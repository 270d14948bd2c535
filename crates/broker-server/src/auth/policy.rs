//! The rules in force, deciding a login by them, and replacing them.
//!
//! A login is decided without a lock, and then confirmed and given to the core under the lock that
//! a replacement holds while it disconnects. So no connection outlives the password that it used.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;

use broker_core::access::{Authorizer, Identity, Login, Refusal};
use mqtt_codec::Topic;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::acl::Acl;
use super::passwords::{Attempt, Passwords};
use super::turns::{Check, Turns};
use super::{AuthSettings, Authenticator, Credentials, Verdict};
use crate::Error;
use crate::engine::Engine;

/// Hashing gets half of the cores, so that a flood of logins cannot starve connected clients.
const MAX_HASHING_THREADS: usize = 8;
/// An embedder's authenticator mostly waits, for a database or another service.
const AUTHENTICATOR_THREADS: usize = 16;

/// A handle to a broker's rules.
#[derive(Clone)]
pub(crate) struct Auth(Arc<Shared>);

struct Shared {
    policy: RwLock<Arc<Policy>>,
    /// Held through a change, so that changes build on each other. On the leader of a cluster it has
    /// the engine that the clients are passed on to.
    changing: Mutex<Option<Engine>>,
    /// For the clients that a follower relays, of which no engine here knows.
    announced: watch::Sender<Arc<Policy>>,
    hashing: Arc<Turns>,
    asking: Arc<Turns>,
}

/// Settings, with their files read.
#[derive(Clone, Default)]
pub(crate) struct Policy {
    settings: AuthSettings,
    users: Option<Users>,
    authorizer: Option<Arc<dyn Authorizer>>,
    /// Some listener takes users from certificates, so no listener may take a name on trust.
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
    /// TLS has verified it.
    Certified(Arc<str>),
    /// It was to be named by its certificate, which has no name.
    Nameless,
}

/// A login, and the rules that it was decided by.
pub(crate) struct Decision {
    login: Login,
    policy: Arc<Policy>,
}

/// A password, and the entry that it must match.
struct PasswordCheck {
    attempt: Attempt,
    password: Vec<u8>,
}

impl Check for PasswordCheck {
    fn is_proven(&self) -> bool {
        self.attempt.is_proven()
    }

    fn run(self) -> Verdict {
        if self.attempt.verify(&self.password) { Verdict::Accepted } else { Verdict::Refused }
    }
}

impl Decision {
    /// Whether `bind_client_ids` keeps this login from `client_id`. The separator is a colon since no
    /// name in a password file has one, and so no user's ids are another's too.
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
    pub(crate) fn load(settings: &AuthSettings) -> Result<Self, Error> {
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

    /// The login of a client whose name, if it gave one, nothing can verify.
    fn unverified(&self) -> Login {
        if !self.settings.allows_anonymous() {
            Login::Refused(Refusal::NotAuthorized)
        } else if self.users.is_none() && !self.has_certified_users {
            Login::Unchecked
        } else {
            Login::Anonymous
        }
    }

    /// Whether a login that `old` allowed has lost its grounds.
    fn revokes(&self, old: &Self, login: &Login) -> bool {
        match login {
            Login::Unchecked => self.unverified() != Login::Unchecked,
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
            changing: Mutex::default(),
            announced: watch::Sender::default(),
            hashing: Turns::new((cores / 2).clamp(1, MAX_HASHING_THREADS)),
            asking: Turns::new(AUTHENTICATOR_THREADS),
        }))
    }
}

impl Auth {
    pub(crate) fn has_passwords(&self) -> bool {
        self.0.policy.read().users.is_some()
    }

    pub(crate) fn allows_anonymous(&self) -> bool {
        self.0.policy.read().settings.allows_anonymous()
    }

    /// A key that locks the broker now, and that `new` lacks.
    pub(crate) fn lock_missing_from(&self, new: &AuthSettings) -> Option<&'static str> {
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

    /// For a post, which has no client id.
    pub(crate) fn may_publish(&self, user: Option<&str>, topic: Topic<'_>) -> bool {
        let authorizer = self.0.policy.read().authorizer.clone();
        authorizer.is_none_or(|own| own.permissions(&Identity::new(user, "")).may_publish(topic))
    }

    /// For a post. With no passwords set, nobody is accepted.
    pub(crate) async fn verify(&self, user: &str, password: &[u8], peer: SocketAddr) -> Verdict {
        if !self.has_passwords() {
            return Verdict::Refused;
        }
        let (user, password, client_id) = (user.into(), password.into(), String::new());
        let claim = Claim::Named(Credentials { user, password, client_id, peer });
        loop {
            let decision = self.decide(&claim).await;
            match self.confirm(decision).map(|(login, _)| login) {
                Some(Login::User(_)) => return Verdict::Accepted,
                Some(Login::Refused(Refusal::Busy)) => return Verdict::Unavailable,
                Some(_) => return Verdict::Refused,
                None => {}
            }
        }
    }

    pub(crate) async fn decide(&self, claim: &Claim) -> Decision {
        let policy = self.0.policy.read().clone();
        let login = match (claim, &policy.users) {
            (Claim::Certified(user), _) => Login::User(user.clone()),
            (Claim::Nameless, _) => Login::Refused(Refusal::BadCredentials),
            (Claim::Nobody, _) | (Claim::Named(_), None) => policy.unverified(),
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

    async fn ask(&self, users: &Users, credentials: &Credentials) -> Verdict {
        let address = credentials.peer.ip();
        match users {
            Users::Custom(custom) => {
                let (custom, credentials) = (custom.clone(), credentials.clone());
                self.0.asking.take(address, move || custom.verify(&credentials)).await
            }
            Users::Passwords(passwords) => {
                let Credentials { user, password, .. } = credentials;
                let Some(attempt) = passwords.attempt(user, password) else {
                    return Verdict::Refused;
                };
                let check = PasswordCheck { attempt, password: password.clone() };
                self.0.hashing.take(address, check).await
            }
        }
    }

    /// Puts `policy` in force, for connected clients too.
    pub(crate) fn replace(&self, engine: &Engine, policy: Policy) -> Result<(), Error> {
        self.change(engine, |_| Ok(policy), None)
    }

    /// Reads the files again. If one is bad, nothing changes.
    pub(crate) fn reload(&self, engine: &Engine) -> Result<(), Error> {
        self.change(engine, |old| Policy::load(&old.settings), None)
    }

    /// From now on, a name that nothing has verified counts for nobody.
    pub(crate) fn expect_certified_users(&self, engine: &Engine) -> Result<(), Error> {
        self.change(engine, |old| Ok(Policy { has_certified_users: true, ..old.clone() }), None)
    }

    /// A login of `user` that is under way is decided again.
    pub(crate) fn disconnect(&self, engine: &Engine, user: &str) -> Result<(), Error> {
        self.change(engine, |old| Ok(old.clone()), Some(user))
    }

    /// Puts the rules, and later changes to them, in force on one more engine.
    pub(crate) fn extend_to(&self, engine: Option<Engine>) -> Result<(), Error> {
        let mut leading = self.0.changing.lock();
        *leading = engine;
        let authorizer = self.0.policy.read().authorizer.clone();
        leading.as_ref().map_or(Ok(()), |own| own.core(|core| core.set_authorizer(authorizer)))
    }

    /// Resolves once a change takes the grounds from a login that has just been confirmed.
    pub(crate) fn revocation(&self, login: Login) -> impl Future<Output = ()> + use<> {
        let mut policies = self.0.announced.subscribe();
        let mut old = policies.borrow().clone();
        async move {
            while policies.changed().await.is_ok() {
                let new = policies.borrow_and_update().clone();
                if new.revokes(&old, &login) {
                    return;
                }
                old = new;
            }
        }
    }

    fn change(
        &self,
        engine: &Engine,
        make: impl FnOnce(&Policy) -> Result<Policy, Error>,
        unwanted: Option<&str>,
    ) -> Result<(), Error> {
        let leading = self.0.changing.lock();
        let old = self.0.policy.read().clone();
        let mut new = make(&old)?;
        new.has_certified_users |= old.has_certified_users;
        if let (Some(Users::Passwords(old)), Some(Users::Passwords(new))) =
            (&old.users, &mut new.users)
            && let Some(new) = Arc::get_mut(new)
        {
            new.inherit(old);
        }
        let is_unwanted =
            |login: &Login| matches!(login, Login::User(user) if Some(&**user) == unwanted);
        let mut current = self.0.policy.write();
        let enforce = |core: &mut broker_core::Broker| {
            // First, so that the wills of those who must leave are judged by the new rules.
            core.set_authorizer(new.authorizer.clone());
            core.disconnect_logins(|login: &Login| new.revokes(&old, login) || is_unwanted(login));
        };
        engine.core(enforce)?;
        // It fails only if its term is over, and its clients with it.
        let _ = leading.as_ref().map(|engine| engine.core(enforce));
        *current = Arc::new(new);
        self.0.announced.send_replace(current.clone());
        Ok(())
    }
}
