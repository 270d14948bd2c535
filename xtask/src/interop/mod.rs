//! `cargo xtask interop`: other people's clients against the built broker.

mod mosquitto;
mod tally;
mod textdist;

use std::path::{self, Path, PathBuf};
use std::process;

use anyhow::Result;

use self::tally::Tally;
use crate::node::Node;
use crate::python::Python;
use crate::server::{self, Server};
use crate::textdist::Programs;
use crate::workspace::{self, Profile};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Check this broker-server, in place of a new debug build
    #[arg(long, value_name = "PATH")]
    holdfast: Option<PathBuf>,
    /// Check this textdist, in place of a new debug build
    #[arg(long, value_name = "PATH")]
    textdist: Option<PathBuf>,
}

/// Runs every check. The last line printed is the tally, whether or not it ends in failure.
pub(crate) fn run(options: &Options) -> Result<()> {
    let tally = check(options)?;
    println!("{tally}");
    if tally.has_failures() {
        process::exit(1);
    }
    Ok(())
}

fn check(options: &Options) -> Result<Tally> {
    let [tcp, websocket] = server::free_addresses()?;
    let urls = [format!("tcp://{tcp}"), format!("ws://{websocket}")];

    let mosquitto = mosquitto::Clients::find(tcp)?;
    let mut paho = Python::prepare()?.script("paho_checks.py");
    paho.args([tcp.port().to_string(), websocket.port().to_string()]);
    let mut mqtt_js = Node::prepare()?.script("mqtt_js.mjs")?;
    mqtt_js.arg(format!("ws://{websocket}/mqtt"));

    let binary = match &options.holdfast {
        Some(path) => path.clone(),
        None => workspace::build("broker-server", Profile::Debug)?,
    };
    let folder = workspace::scratch()?;
    let command = server::holdfast(&binary, folder.path(), &urls);
    let mut broker = Server::start(command, folder.path(), &[tcp, websocket])?;

    let mut tally = Tally::default();
    mosquitto.check(&mut broker, &mut tally);
    tally.script("Paho", &mut paho);
    tally.script("MQTT.js", &mut mqtt_js);
    tally.record("the broker is still running", broker.check_running());
    if tally.has_failures() {
        eprintln!("The broker's log ends:\n{}", broker.log_tail()?);
    }
    dashboard(&binary, &mut tally)?;
    textdist::check(&Programs::find(options.textdist.as_deref(), Some(&binary))?, &mut tally)?;
    Ok(tally)
}

/// Leaves its screenshots in `target/xtask/dashboard`.
fn dashboard(binary: &Path, tally: &mut Tally) -> Result<()> {
    let (node, screenshots) = (Node::prepare()?, workspace::cache("dashboard")?);
    for name in [
        "dashboard",
        "dashboard_bridges",
        "dashboard_clients",
        "dashboard_history",
        "dashboard_messages",
        "dashboard_topics",
    ] {
        let folder = workspace::scratch()?;
        let mut script = node.script(&format!("{name}.mjs"))?;
        script.arg(path::absolute(binary)?).arg(&screenshots).current_dir(&folder);
        tally.script(name, &mut script);
    }
    Ok(())
}
