//! What clients see when nodes go.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use mqtt_codec::{Ack, Packet, Property, QoS, ReasonCode, Version};

use super::Cluster;
use crate::http::consumer::Consumer;
use crate::http::{Server, orders, wait_until};
use crate::mqtt::{Event, Login, Publication};
use crate::packets::get;
use crate::process::Folder;

const V5: Version = Version::V5;

fn message(topic: &str, payload: &str) -> Publication {
    Publication::new(topic, payload, QoS::AtLeastOnce)
}

#[test]
fn all_state_outlives_the_leader_and_is_found_through_any_node() {
    let (consumer, shore_folder) = (Consumer::start(), Folder::new());
    let shore = Server::start(&shore_folder, "");
    let mut ashore =
        Login::clean(V5, "ashore").open(shore.mqtt).subscribed("log/#", QoS::AtLeastOnce);
    let bridge = format!(
        "[[bridge]]\nname = 'shore'\nurl = 'tcp://{}'\nout = ['log/#']\nqos = 2",
        shore.mqtt
    );
    let settings = format!("[mqtt]\nwill_grace = '100ms'\n{}", orders(&consumer.url, &bridge));
    let mut cluster = Cluster::new(&settings).started();
    let [leader, near, far] = cluster.leader();

    let (away, sender) = (Login::persistent(V5, "away"), Login::persistent(V5, "sender"));
    away.open(cluster.mqtt(far)).subscribed("plant/#", QoS::ExactlyOnce).disconnect();
    let doomed = Login::clean(V5, "doomed").with_will(message("plant/will", "gone"));
    let _doomed = doomed.open(cluster.mqtt(leader));
    let mut sending = sender.open(cluster.mqtt(near));
    sending.publish(&message("plant/state", "running").retained());
    sending.publish(&message("log/1", "first"));
    assert_eq!(ashore.receive().payload, b"first");
    let once = Publication::new("plant/once", "once", QoS::ExactlyOnce);
    sending.send(&once.packet());
    sending.expect(Event::PubRec(once.id));
    cluster.node(far).http.post("order.new", 1);
    consumer.expect(1).ack();
    cluster.node(leader).http.post("order.new", 2);
    let _unanswered = consumer.expect(2);
    // Checkpoints are written four times a second, which is sooner than this will comes.
    let mut watcher =
        Login::clean(V5, "watcher").open(cluster.mqtt(near)).subscribed("tick", QoS::AtLeastOnce);
    let will = message("tick", "").with([Property::WillDelayInterval(1)]);
    drop(Login::persistent(V5, "timer").with_will(will).open(cluster.mqtt(far)));
    watcher.receive();

    cluster.nodes[leader] = None;
    sending.expect(Event::Closed);
    cluster.leader();

    consumer.expect(2).ack();
    let mut sending = sender.resume(cluster.mqtt(far));
    sending.send(&once.packet());
    sending.expect(Event::PubRec(once.id));
    sending.send(&Packet::PubRel(Ack::new(once.id)));
    sending.expect(Event::PubComp(once.id));
    sending.publish(&message("log/2", "second"));
    assert_eq!(ashore.receive().payload, b"second");

    let mut back = away.resume(cluster.mqtt(near));
    for payload in ["running", "once", "gone"] {
        assert_eq!(back.receive().payload, payload.as_bytes());
    }
    back.ping();
    let mut late =
        Login::clean(V5, "late").open(cluster.mqtt(far)).subscribed("plant/+", QoS::AtLeastOnce);
    assert_eq!(late.receive().payload, b"running");
}

#[test]
fn a_node_without_a_majority_closes_its_clients_and_takes_nothing() {
    for survivor in 0..2 {
        let mut cluster = Cluster::new("").started();
        let roles = cluster.leader();
        let (last, login) = (roles[survivor], Login::clean(V5, "client"));
        let mut client = login.open(cluster.mqtt(last));
        (0..3).filter(|index| *index != last).for_each(|index| cluster.nodes[index] = None);

        // Nobody wants this message, so a single broker would acknowledge it at once.
        client.send(&message("nobody", "x").packet());
        client.expect(Event::Closed);
        wait_until(|| !cluster.is_ready(last));
        let mut refused = login.dial(cluster.mqtt(last));
        refused.flush();
        refused.expect(Event::Refused(ReasonCode::SERVER_UNAVAILABLE));
        assert!(get(cluster.node(last).http.address, "/servingz").starts_with("HTTP/1.1 503"));
        cluster
            .node(last)
            .http
            .try_post("a", 1)
            .unwrap()
            .refused(503, "out of touch with a leader");
        wait_until(|| cluster.status(last)["nodes"][last]["role"] == "leaderless");
        let (metrics, id) = (cluster.metrics(last), last + 1);
        let role = format!("cluster_node_role{{node=\"{id}\",role=\"leaderless\"}} 1");
        for line in ["ready 0", "cluster_has_leader 0", &role] {
            assert!(metrics.contains(&format!("\nholdfast_{line}\n")), "{line} in {metrics}");
        }

        cluster.start(roles[2]);
        cluster.leader();
        assert!(get(cluster.node(last).http.address, "/servingz").starts_with("HTTP/1.1 200"));
        login.open(cluster.mqtt(last)).publish(&message("nobody", "x"));
    }
}

#[test]
fn the_clients_of_a_lost_follower_have_time_to_return_before_their_wills() {
    let mut cluster = Cluster::new("").started();
    let [leader, lost, _] = cluster.leader();
    let mut watcher = Login::clean(V5, "watcher")
        .open(cluster.mqtt(leader))
        .subscribed("will/+", QoS::AtLeastOnce);
    let login =
        |name: &str| Login::clean(V5, name).with_will(message(&format!("will/{name}"), name));
    drop(login("crashed").open(cluster.mqtt(lost)));
    assert_eq!(watcher.receive().payload, b"crashed");

    let _stranded = login("stranded").open(cluster.mqtt(lost));
    cluster.nodes[lost] = None;
    wait_until(|| cluster.node(leader).http.api("GET", "stats").ok()["clients_connected"] == 1);
    Login::clean(V5, "other").open(cluster.mqtt(leader)).publish(&message("will/none", "none"));
    assert_eq!(watcher.receive().payload, b"none");
}

#[test]
fn a_client_that_reads_nothing_holds_up_no_other_on_its_follower() {
    let mut cluster = Cluster::new("").started();
    let [leader, follower, _] = cluster.leader();
    let address = cluster.mqtt(follower);
    let [mut stalled, mut quick] = ["stalled", "quick"]
        .map(|name| Login::persistent(V5, name).open(address).subscribed("bulk", QoS::AtLeastOnce));
    // Far more than the sockets and the stream's window hold.
    let (mut sender, bulk) =
        (Login::clean(V5, "sender").open(cluster.mqtt(leader)), "x".repeat(256 << 10));
    for _ in 0..64 {
        sender.publish(&message("bulk", &bulk));
        assert_eq!(quick.receive().payload.len(), bulk.len());
    }
    (0..64).for_each(|_| assert_eq!(stalled.receive().payload.len(), bulk.len()));
}

#[test]
fn every_node_reports_the_cluster_and_only_the_leader_the_broker() {
    let mut cluster = Cluster::new("").started();
    let [leader, follower, lost] = cluster.leader();
    cluster.nodes[lost] = None;
    for node in [leader, follower] {
        let (metrics, leads) = (cluster.metrics(node), node == leader);
        let has = |line: String| metrics.contains(&format!("\nholdfast_{line}"));
        let of = |name, index: usize, value| {
            has(format!("cluster_node_{name}{{node=\"{}\"}} {value}", index + 1))
        };
        assert!(
            has("ready 1".into()) && has(format!("cluster_leading {}", u8::from(leads))),
            "{metrics}"
        );
        assert!(of("healthy", follower, "1") && of("healthy", lost, "0"), "{metrics}");
        assert!(of("lag_records", follower, "") && !of("lag_records", lost, ""), "{metrics}");
        assert_eq!(has("sessions ".into()), leads);
    }
}

#[test]
fn the_bridge_of_a_leader_that_may_have_been_deposed_sends_nothing_again() {
    const PUBLISH: u8 = 3;
    let far = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("tcp://{}", far.local_addr().unwrap());
    let bridge = format!("[[bridge]]\nname = 'shore'\nurl = '{url}'\nout = ['log']\nqos = 2");
    let mut cluster = Cluster::new(&bridge).started();
    let [leader, followers @ ..] = cluster.leader();
    let message = Publication::new("log", "once", QoS::ExactlyOnce);
    Login::clean(V5, "sender").open(cluster.mqtt(leader)).publish(&message);
    // The kinds of the packets that come, none of which is long.
    let kinds = |mut link: TcpStream| {
        std::iter::from_fn(move || {
            let mut head = [0; 2];
            link.read_exact(&mut head).ok()?;
            link.read_exact(&mut vec![0; head[1].into()]).ok().map(|()| head[0] >> 4)
        })
    };
    let accept = || {
        let link = far.accept().unwrap().0;
        let mut sent = kinds(link.try_clone().unwrap());
        sent.next().expect("a CONNECT");
        (link, sent)
    };

    let (mut link, mut sent) = accept();
    link.write_all(&[0x20, 3, 0, 0, 0]).unwrap();
    assert!(sent.any(|kind| kind == PUBLISH));
    drop((link, sent));

    // For all that the leader knows, the others have elected one of them and finished the exchange.
    let (mut link, mut sent) = accept();
    followers.into_iter().for_each(|index| cluster.nodes[index] = None);
    link.write_all(&[0x20, 3, 1, 0, 0]).unwrap();
    assert!(!sent.any(|kind| kind == PUBLISH));
}

#[test]
fn a_new_leader_serves_without_the_files_of_its_outlets_and_uses_them_once_they_are_back() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let shore = Server::start(&folder, "");
    let mut ashore =
        Login::clean(V5, "ashore").open(shore.mqtt).subscribed("log", QoS::AtLeastOnce);
    let outlets = format!(
        "dead_letters = ['lost']\n[[dead_letter]]\nname = 'lost'\ndir = 'letters'\ncount = 1\n\
         [[bridge]]\nname = 'shore'\nurl = 'tcp://{}'\nout = ['log']\nusername = 'ship'\n\
         password_file = 'password'",
        shore.mqtt
    );
    let cluster = Cluster::new(&orders(&consumer.url, &outlets));
    cluster.folders.iter().for_each(|folder| folder.write("password", "secret"));
    let mut cluster = cluster.started();
    let [old, ..] = cluster.leader();
    for own in &cluster.folders {
        fs::remove_file(own.path("password")).unwrap();
        fs::remove_dir_all(own.path("letters")).unwrap();
        own.write("letters", "a file in the folder's place");
    }
    cluster.nodes[old] = None;

    let [new, ..] = cluster.leader();
    cluster.node(new).process.stderr.wait_for("cannot start a dispatcher or bridge");
    wait_until(|| {
        let bridge = &cluster.node(new).http.api("GET", "bridges").ok()["items"][0];
        bridge["last_failure"].as_str().is_some_and(|cause| cause.contains("cannot read"))
    });
    Login::clean(V5, "sender").open(cluster.mqtt(new)).publish(&message("log", "meanwhile"));
    cluster.node(new).http.post("order.new", 1);
    cluster.folders[new].write("password", "secret");
    fs::remove_file(cluster.folders[new].path("letters")).unwrap();
    assert_eq!(ashore.receive().payload, b"meanwhile");
    consumer.expect(1).ack();
}
