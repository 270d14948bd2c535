//! Users, and a simple set of rules for them.

use std::sync::Arc;

use broker_core::access::{Authorizer, Identity, Login as Who, Permissions, Scope};
use mqtt_codec::{Filter, Topic};

use super::{Client, Login, Rig, v5};

/// A user may use the topics under their name, and `admin` all of them.
struct OwnTopics {
    revoked: &'static str,
}

struct Prefix(Option<String>);

impl Authorizer for OwnTopics {
    fn permissions(&self, client: &Identity<'_>) -> Box<dyn Permissions> {
        let user = client.user.filter(|user| *user != self.revoked);
        Box::new(Prefix(user.map(|user| if user == "admin" { "" } else { user }.into())))
    }
}

impl Permissions for Prefix {
    fn may_publish(&self, topic: Topic<'_>) -> bool {
        self.may_read(topic)
    }

    fn may_read(&self, topic: Topic<'_>) -> bool {
        self.0.as_ref().is_some_and(|prefix| {
            prefix.is_empty() || topic.as_str().split('/').next() == Some(prefix)
        })
    }

    fn readable(&self, filter: Filter<'_>) -> Vec<Scope> {
        let own = match self.0.as_deref() {
            Some("") => Some(filter.to_buf()),
            own => {
                own.and_then(|name| Filter::new(&format!("{name}/#")).ok()?.intersection(filter))
            }
        };
        Vec::from_iter(own.map(|part| Scope::new(part, Vec::new())))
    }
}

pub(crate) fn revoke(rig: &Rig, revoked: &'static str) {
    rig.broker(|broker, _| broker.set_authorizer(Some(Arc::new(OwnTopics { revoked }))));
}

pub(crate) fn enforce(rig: &Rig) {
    revoke(rig, "");
}

pub(crate) fn ruled() -> Rig {
    let rig = Rig::new();
    enforce(&rig);
    rig
}

pub(crate) fn user(name: &str) -> Who {
    Who::User(name.into())
}

#[track_caller]
pub(crate) fn log_in(rig: &Rig, name: &str, login: Login) -> Client {
    rig.dial_as(user(name), login).accepted()
}

#[track_caller]
pub(crate) fn reader(rig: &Rig, name: &str, login: Login, filter: &str, qos: u8) -> Client {
    let client = log_in(rig, name, login);
    client.subscribe(filter, qos);
    client
}

pub(crate) fn admin(rig: &Rig) -> Client {
    log_in(rig, "admin", v5(""))
}
