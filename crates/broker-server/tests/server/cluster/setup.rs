//! Setting a cluster up, and looking after it.

use mqtt_codec::{QoS, Version};
use rustix::process::Signal;

use super::{Cluster, SECRET};
use crate::http::consumer::Consumer;
use crate::http::{Server, orders};
use crate::mqtt::{Login, Publication};
use crate::process::{Folder, LOOPBACK};
use crate::secure::authority::Authority;

#[test]
fn a_single_broker_becomes_a_cluster_over_tls_and_a_followers_backup_a_single_broker() {
    let cluster = Cluster::new("cert = 'server.pem'\nkey = 'server.key'\nca = 'ca.pem'");
    let authority = Authority::new("ship");
    cluster.folders.iter().for_each(|folder| authority.equip(folder));
    let (single, away) =
        (Server::start(&cluster.folders[1], ""), Login::persistent(Version::V3_1_1, "away"));
    away.open(single.mqtt).subscribed("a", QoS::AtLeastOnce).disconnect();
    let publish = |address, payload: &str| {
        Login::clean(Version::V5, "b").open(address).publish(&Publication::new(
            "a",
            payload,
            QoS::AtLeastOnce,
        ));
    };
    publish(single.mqtt, "alone");
    single.process.stop();

    let mut cluster = cluster.started();
    cluster.nodes[1].take().unwrap().process.stop();
    let alone = cluster.folders[1].run(LOOPBACK);
    alone.failed_with(&["belongs to a node of a cluster"]);
    cluster.folders[1].run("store verify --data-dir data").succeeded();

    let follower = if cluster.leader()[0] == 0 { 2 } else { 0 };
    publish(cluster.mqtt(follower), "together");
    let (copy, server) = (Folder::new(), cluster.node(follower).http.address);
    copy.run(&format!("admin --server {server} backup data")).succeeded();
    let restored = Server::start(&copy, "");
    let mut back = away.resume(restored.mqtt);
    ["alone", "together"]
        .iter()
        .for_each(|payload| assert_eq!(back.receive().payload, payload.as_bytes()));
}

#[test]
fn the_admin_command_shows_roles_and_changes_members() {
    let mut cluster = Cluster::new("").started();
    let [leader, asked, gone] = cluster.leader();
    cluster.nodes[gone] = None;
    let (folder, server) = (Folder::new(), cluster.node(asked).http.address);
    let admin = |words: &str| folder.run(&format!("admin --server {server} cluster {words}"));
    let roles = || {
        let table = admin("").succeeded().stdout;
        Vec::from_iter(
            table.lines().skip(1).map(|row| row.split_whitespace().nth(2).unwrap().to_owned()),
        )
    };
    let shown = roles();
    assert_eq!(
        [leader, asked, gone].map(|index| &*shown[index]),
        ["leader", "follower", "unreachable"]
    );

    admin("remove 9").failed_with(&["node 9 is not a member"]);
    admin("add 4 nowhere").failed_with(&["\"nowhere\" is not HOST:PORT"]);
    let removal = admin(&format!("remove {}", gone + 1)).succeeded();
    assert_eq!(removal.stdout, format!("removed node {}\n", gone + 1));
    assert!(removal.stderr.contains("fewer than three"));
    assert_eq!(roles().len(), 2);

    Server::start(&folder, "").http.api("GET", "cluster").refused(404, "no [cluster] section");
}

#[test]
fn a_dispatcher_that_a_follower_has_reloaded_runs_once_it_leads() {
    let (mut cluster, consumer) = (Cluster::new("").started(), Consumer::start());
    let [leader, followers @ ..] = cluster.leader();
    for index in followers {
        let file = std::fs::read_to_string(cluster.folders[index].path("broker.toml")).unwrap();
        cluster.folders[index].write("broker.toml", file + &orders(&consumer.url, ""));
        cluster.node(index).process.signal(Signal::HUP);
        cluster.node(index).process.stderr.wait_for("reloaded faults=0");
    }
    cluster.node(followers[0]).http.post("order.new", 1);
    assert!(consumer.is_unused());
    cluster.nodes[leader] = None;
    consumer.expect(1).ack();
}

#[test]
fn each_mistake_in_the_section_is_named() {
    let good = "[cluster]\nnode = 1\npeers = { 1 = '127.0.0.1:7883' }\nsecret_file = 'secret'\n";
    let folder = Folder::with("secret", SECRET);
    folder.write("short", "hunter2\n");
    let check = |text: &str| {
        folder.write("a.toml", text);
        folder.run("check --config a.toml")
    };
    let shown = check(good).succeeded();
    assert_eq!(check(&shown.stdout).succeeded().stdout, shown.stdout);
    assert!(shown.stdout.contains("[cluster]\nnode = 1\n") && !shown.stdout.contains(SECRET));

    for (old, new, cause) in [
        ("node = 1\n", "", "cluster.node: this key is missing"),
        ("node = 1", "node = 2", "peers has no address for this node, 2"),
        ("{ 1 =", "{ one =", "\"one\" is not a node's number"),
        ("{ 1 =", "{ 01 = 'a:1', 1 =", "node 1 is named twice"),
        ("{ 1 = '127.0.0.1:7883' }", "['a:1']", "write it as { 1 ="),
        (":7883", "", "\"127.0.0.1\" is not HOST:PORT"),
        ("'secret'", "'short'", "short: the secret has 7 bytes"),
        ("'secret'", "'absent'", "absent: No such file"),
        ("node = 1", "node = 1\ncert = 'a.pem'", "all three of cert, key and ca"),
        ("[cluster]", "[[cluster]]", "write this as [cluster]"),
        ("[cluster]", "storage.sync = '1s'\n[cluster]", "syncs every commit"),
    ] {
        check(&good.replace(old, new)).failed_with(&[cause]);
    }
}

#[test]
fn a_certificate_that_other_nodes_would_refuse_is_found_by_check() {
    let (folder, authority) = (Folder::with("secret", SECRET), Authority::new("cluster"));
    authority.equip(&folder);
    Authority::new("stranger").issue("node").save(&folder, "foreign");
    authority.issue("node").save(&folder, "own");
    let check = |name: &str, host: &str| {
        let tls = format!("cert = '{name}.pem'\nkey = '{name}.key'\nca = 'ca.pem'");
        let section = format!("node = 1\npeers = {{ 1 = '{host}:7883' }}\nsecret_file = 'secret'");
        folder.write("a.toml", format!("[cluster]\n{section}\n{tls}"));
        folder.run("check --config a.toml")
    };
    check("own", "127.0.0.1").succeeded();
    check("own", "[::2]").failed_with(&["own.pem", "lacks ::2"]);
    check("foreign", "127.0.0.1").failed_with(&["foreign.pem", "not signed by"]);
}
