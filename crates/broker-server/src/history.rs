//! Queries of the [histories](crate::History).
//!
//! ```
//! use broker_server::history::Query;
//! use broker_server::{Broker, History, MemoryPersistence, Message, Settings};
//!
//! let broker = Broker::start(MemoryPersistence::new(), Settings::default())?;
//! broker.set_history([History::new(["ship/#".parse()?])])?;
//! broker.publish(&Message::new("ship/7/engine", "1200"))?;
//!
//! let mut query = Query::new("ship/+/engine".parse()?);
//! query.from = "-1h".parse()?;
//! let found = broker.query(&query)?.collect::<Result<Vec<_>, _>>()?;
//! assert_eq!(found[0].payload, b"1200");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub use broker_core::admin::{Coverage, HistoryQuery as Query, HistoryStatus as Status, Message};
pub use broker_runtime::history::Messages;
