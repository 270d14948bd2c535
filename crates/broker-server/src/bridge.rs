//! Store-and-forward links to other brokers. Give a [`Bridge`] to
//! [`Broker::add_bridge`](crate::Broker::add_bridge).

pub use broker_connectors::bridge::{
    Backlog, Bridge, BridgeProtocol, BridgeState, BridgeStatus, Budget, BudgetStatus, Lane,
    LaneReport, LaneStatus, Link, LinkStatus, Period, Report, Site, Version,
};
