//! TLS, certificates and password files.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::database::{Database, PASSWORD};
use super::{NUMBERS, READINGS, dispatcher};
use crate::fleet::{drained, failing_with, publish};
use crate::http::Server;
use crate::process::Folder;
use crate::secure::authority::Authority;

/// Publishes one message, and expects its row or else a failure with this cause.
#[track_caller]
fn expect(database: &Database, folder: &Folder, url: &str, keys: &str, cause: Option<&str>) {
    let before = database.numbers().len();
    let mut server = Server::start(folder, &dispatcher(url, &format!("{NUMBERS}\n{keys}")));
    publish(server.mqtt, 0..1);
    let status = match cause {
        Some(cause) => failing_with(&mut server, cause),
        None => drained(&mut server).to_string(),
    };
    assert_eq!(database.numbers().len() - before, usize::from(cause.is_none()), "{url} {keys}");
    let log = server.process.stop().stderr;
    assert!(!log.contains(PASSWORD) && !status.contains(PASSWORD), "{status}\n{log}");
    fs::remove_dir_all(folder.path("data")).unwrap();
}

#[test]
#[ignore = "needs PostgreSQL"]
fn sslmode_means_what_it_does_to_libpq() {
    let (mut database, folder) = (Database::with(READINGS), Folder::new());
    let (authority, port) = (Authority::new("fleet"), database.address().port());
    folder.write("ca.pem", authority.pem());
    folder.write("other.pem", Authority::new("other").pem());
    authority.issue("holdfast").save(&folder, "client");
    // The certificate is for 127.0.0.1, and `localhost` is another name.
    let url = |host: &str, query: &str| {
        format!("postgres://holdfast:{PASSWORD}@{host}:{port}/postgres?hostaddr=127.0.0.1{query}")
    };
    let no_tls = Some("does not support TLS");
    expect(&database, &folder, &url("127.0.0.1", ""), "", None);
    expect(&database, &folder, &url("127.0.0.1", ""), "ca = 'ca.pem'", no_tls);
    expect(&database, &folder, &url("127.0.0.1", "&sslmode=require"), "", no_tls);

    let identity = authority.issue("server");
    database.write("data/server.crt", &identity.cert);
    database.write("data/server.key", &identity.key);
    database.write("data/ca.pem", &authority.pem());
    database.write("more.conf", "ssl = on\nssl_ca_file = 'ca.pem'");
    database.allow("hostssl all all 127.0.0.1/32 scram-sha-256");
    database.crash();
    database.start();
    let untrusted = Some("invalid peer certificate");
    for (host, query, keys, cause) in [
        ("127.0.0.1", "&channel_binding=require", "ca = 'ca.pem'", None),
        ("127.0.0.1", "&sslmode=disable", "", Some("no encryption")),
        ("localhost", "&sslmode=require", "", None),
        ("localhost", "&sslmode=require", "ca = 'other.pem'", untrusted),
        ("localhost", "&sslmode=verify-ca&sslrootcert=ca.pem", "", None),
        ("localhost", "&sslmode=verify-full", "ca = 'ca.pem'", Some("not valid for name")),
    ] {
        expect(&database, &folder, &url(host, query), keys, cause);
    }

    database.allow("hostssl all all 127.0.0.1/32 cert");
    database.crash();
    database.start();
    let (url, keys) =
        (url("127.0.0.1", ""), "ca = 'ca.pem'\ncert = 'client.pem'\nkey = 'client.key'");
    expect(&database, &folder, &url, "ca = 'ca.pem'", Some("requires a valid client certificate"));
    expect(&database, &folder, &url, keys, None);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_password_comes_from_a_file_which_is_read_for_each_connection() {
    let (database, folder) = (Database::with(READINGS), Folder::new());
    let url = format!("postgres://holdfast@{}/postgres", database.address());
    folder
        .write("pgpass", format!("*:*:other:*:wrong\n127.0.0.1:*:postgres:holdfast:{PASSWORD}\n"));
    fs::set_permissions(folder.path("pgpass"), PermissionsExt::from_mode(0o600)).unwrap();
    expect(&database, &folder, &format!("{url}?passfile=pgpass"), "", None);

    folder.write("password", format!("old {PASSWORD}\n"));
    let keys = format!("{NUMBERS}\npassword_file = 'password'");
    let mut server = Server::start(&folder, &dispatcher(&url, &keys));
    publish(server.mqtt, 1..2);
    assert!(!failing_with(&mut server, "password authentication failed").contains(PASSWORD));
    folder.write("password", format!("{PASSWORD}\r\n"));
    drained(&mut server);
    database.assert_has_once(0..2);
}
