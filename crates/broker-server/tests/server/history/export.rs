//! Exports, from `admin` and as a download.

use std::io;

use super::*;
use crate::process::Process;

#[test]
fn a_download_has_the_same_text_as_the_command() {
    let folder = Folder::new();
    let server = Server::start(&folder, SHIPS);
    server.log(0..2500, QoS::AtMostOnce, 0);
    for (format, flag, lines) in [("jsonl", "--json", 2500), ("csv", "--csv", 2501)] {
        let (headers, body) = server.export(&format!("filter=ship/%23&from=-1h&format={format}"));
        let text = io::read_to_string(body).unwrap();
        assert_eq!(text.lines().count(), lines);
        let printed = server.ask(&format!("messages ship/# {flag}")).succeeded().stdout;
        assert!(text.lines().eq(printed.lines()), "{format}");
        assert!(headers["content-disposition"].to_str().unwrap().ends_with(format));
        assert!(headers["holdfast-coverage"].to_str().unwrap().contains("reaches back only to"));
    }
}

#[test]
fn no_cell_of_a_csv_is_a_formula_and_each_gives_back_what_was_sent() {
    let folder = Folder::new();
    let server = Server::start(&folder, "[[history]]\nfilters = ['#']");
    let cells = [
        ("=SUM(A1:A9)", "'=SUM(A1:A9)"),
        ("+1", "'+1"),
        ("@A1", "'@A1"),
        ("-2*3", "'-2*3"),
        ("\t=1", "'\t'=1"),
        ("\r=1", "'\r'=1"),
        ("a;=1", "a;'=1"),
        ("-12.5", "-12.5"),
        ("\"a\",\nb;c", "\"a\",\nb;c"),
        ("선박 é", "선박 é"),
    ];
    let mut client = Login::clean(Version::V5, "=id").as_user("@user", "").open(server.mqtt);
    for (payload, _) in cells {
        client.publish(&Publication::new("-topic", payload, QoS::AtLeastOnce));
    }

    let text = io::read_to_string(server.export("filter=%23&format=csv").1).unwrap();
    let mut reader = csv::Reader::from_reader(text.strip_prefix('\u{feff}').unwrap().as_bytes());
    let headers = reader.headers().unwrap().clone();
    let rows = Vec::from_iter(reader.records().map(Result::unwrap));
    assert_eq!(rows.len(), cells.len());
    for (row, (_, payload)) in rows.iter().zip(cells) {
        let cell = |name| &row[headers.iter().position(|header| header == name).unwrap()];
        let found = ["topic", "client_id", "user", "payload"].map(cell);
        assert_eq!(found, ["'-topic", "'=id", "'@user", payload]);
    }
}

#[test]
fn an_export_that_the_history_overtakes_or_whose_broker_dies_fails_visibly() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, SHIPS);
    // More than the sockets and pipes on the way can hold.
    server.log(0..512, QoS::AtLeastOnce, 64 << 10);
    let arguments = format!("admin --server {} messages ship/# --csv", server.http.address);
    let [overtaken, cut] = [(); 2].map(|()| {
        let mut command = Process::spawn(&mut folder.command(&arguments));
        command.stdout.wait_for("ship/0");
        command
    });
    let query = "filter=ship/%23&format=csv";
    let (strict, lenient) =
        (server.export(query).1, server.export(&format!("{query}&allow_gaps=true")).1);

    server.reload_with(&folder, &format!("{SHIPS}max_bytes = '1MiB'"));
    crate::http::wait_until(|| server.http.list("histories?")[0]["messages"] != 512);
    assert!(io::read_to_string(strict).is_err());
    assert!(io::read_to_string(lenient).unwrap().contains("\"511 "));
    let ended = overtaken.finish().failed_with(&["incomplete"]);
    assert!(ended.stderr.contains("were given up") && ended.stdout.contains("\"511 "));
    server.kill();
    cut.finish().failed_with(&["incomplete"]);
}
