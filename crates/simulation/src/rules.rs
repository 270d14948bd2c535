//! Access rules that split each subscription into two scopes, and forbid at most one filter to one
//! user.
//!
//! This exercises the broker's narrowing of subscriptions when rules change, while the model can
//! still demand every message for the other users.

use broker_core::access::{Authorizer, Identity, Permissions, Scope};
use mqtt_codec::{Filter, Topic};

use crate::model::covers;
use crate::plan::GUEST;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Rules {
    /// Each filter is split into the topics that this one matches, and the rest.
    pub(crate) split_at: &'static str,
    /// The topics that [`GUEST`] may not read.
    pub(crate) forbidden: Option<&'static str>,
}

impl Authorizer for Rules {
    fn permissions(&self, client: &Identity<'_>) -> Box<dyn Permissions> {
        let forbidden = self.forbidden.filter(|_| client.user == Some(GUEST));
        Box::new(Self { forbidden, ..*self })
    }
}

impl Permissions for Rules {
    fn may_publish(&self, _: Topic<'_>) -> bool {
        true
    }

    fn may_read(&self, topic: Topic<'_>) -> bool {
        self.forbidden.is_none_or(|filter| !covers(filter, topic.as_str()))
    }

    fn readable(&self, filter: Filter<'_>) -> Vec<Scope> {
        let parse = |text| Filter::new(text).expect("the plan's filters are valid");
        let split = parse(self.split_at);
        let forbidden = Vec::from_iter(self.forbidden.map(|text| parse(text).to_buf()));
        let inside = filter.intersection(split).map(|both| Scope::new(both, forbidden.clone()));
        let outside = Scope::new(filter.to_buf(), [vec![split.to_buf()], forbidden].concat());
        inside.into_iter().chain([outside]).collect()
    }
}
