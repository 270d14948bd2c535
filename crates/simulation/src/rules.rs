//! Access rules that forbid nothing, and yet split each subscription into two scopes.
//!
//! This exercises the broker's narrowing of subscriptions when rules change, while the model can
//! still demand every message.

use broker_core::access::{Authorizer, Identity, Permissions, Scope};
use mqtt_codec::{Filter, Topic};

/// Splits each filter into the topics that this one matches, and the rest.
#[derive(Clone, Copy)]
pub(crate) struct SplitAt(pub(crate) &'static str);

impl Authorizer for SplitAt {
    fn permissions(&self, _: &Identity<'_>) -> Box<dyn Permissions> {
        Box::new(*self)
    }
}

impl Permissions for SplitAt {
    fn may_publish(&self, _: Topic<'_>) -> bool {
        true
    }

    fn may_read(&self, _: Topic<'_>) -> bool {
        true
    }

    fn readable(&self, filter: Filter<'_>) -> Vec<Scope> {
        let split = Filter::new(self.0).expect("the plan's filters are valid");
        let inside = filter.intersection(split).map(|both| Scope::new(both, Vec::new()));
        inside.into_iter().chain([Scope::new(filter.to_buf(), vec![split.to_buf()])]).collect()
    }
}
