//! Reads and writes the `[[bridge]]` tables, each with its `[[bridge.lane]]` and `[[bridge.link]]`.

use std::slice;

use broker_connectors::bridge::{Bridge, Lane, Link};
use toml::de::DeValue;

use super::{Entry, tables};
use crate::config::DeadLetterFile;
use crate::config::checks::check_bridge;
use crate::config::sections::{BridgeTable, LaneTable, LinkTable, Section};
use crate::config::source::ConfigError;

pub(super) fn read(
    entry: Entry<'_>,
    queues: &[DeadLetterFile],
) -> Result<Vec<Bridge>, ConfigError> {
    let mut all = Vec::new();
    for table in entry.tables()? {
        let (mut bridge, mut own) = (Bridge::new("", ""), table.value.clone());
        if let DeValue::Table(keys) = own.get_mut() {
            keys.remove("lane");
            keys.remove("link");
        }
        Entry { value: &own, ..table }.read::<BridgeTable>(&mut bridge)?;
        bridge.lanes = read_within::<LaneTable>(table, "lane", Lane::default)?;
        bridge.links = read_within::<LinkTable>(table, "link", Link::default)?;
        if bridge.url.is_empty() && bridge.links.is_empty() {
            let cause = "this key is missing, and there is no [[bridge.link]]";
            return Err(Entry { name: "bridge.url", ..table }.error(cause));
        }
        check_bridge(&bridge, &all, queues).map_err(|cause| table.error(cause))?;
        all.push(bridge);
    }
    Ok(all)
}

fn read_within<S: Section>(
    bridge: Entry<'_>,
    key: &str,
    defaults: fn() -> S::Settings,
) -> Result<Vec<S::Settings>, ConfigError> {
    let Some(value) = bridge.value.get_ref().get(key) else { return Ok(Vec::new()) };
    let line = bridge.source.line_at(value.span().start);
    Entry { name: S::NAME, line, value, ..bridge }.read_all::<S>(defaults, |_, _| Ok(()))
}

pub(super) fn write(bridge: &Bridge) -> impl Iterator<Item = String> {
    let own = tables::<BridgeTable>(slice::from_ref(bridge));
    own.chain(tables::<LaneTable>(&bridge.lanes)).chain(tables::<LinkTable>(&bridge.links))
}
