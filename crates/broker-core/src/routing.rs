//! Who wants a topic: the router, with each topic's retained message and each client's will.

mod retained;
mod router;
mod will;

pub(crate) use self::retained::{Retained, Step};
pub(crate) use self::router::backlog::QueueBacklog;
pub(crate) use self::router::{Matches, Route, RouteId, Router, Subscriber};
pub(crate) use self::will::Wills;
