//! The admin token, the sign-in, posts under passwords and ACLs, and HTTPS.

use std::fs::File;
use std::net::SocketAddr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustix::process::Signal;
use serde_json::json;

use super::client::{Client, JSON, Message, envelope};
use super::{PORTS, Server};
use crate::process::{Folder, Process};

const TOKEN: &str = "3f9c1d7e5b2a48f0a6c4";
const WITH_TOKEN: &str = "[http]\nadmin_token_file = 'admin.token'\nhosts = ['broker.example']\n";

fn request(address: SocketAddr, route: &str, headers: &[&str], body: &str) -> Message {
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    Client::new(address).request(route, &(headers + "Content-Type: application/json\r\n"), body)
}

fn reload(process: &mut Process) {
    process.signal(Signal::HUP);
    process.stderr.wait_for("reloaded");
}

#[test]
fn with_a_token_even_this_machine_needs_it_and_no_other_site_gets_in_with_it() {
    let folder = Folder::with("admin.token", format!("\u{feff}{TOKEN} \r\n\r\n"));
    let mut server = Server::start(&folder, WITH_TOKEN);
    let get =
        |headers: &[&str]| request(server.http.address, "GET /api/v1/dead-letters", headers, "");
    let bearer = format!("Authorization: bearer  {TOKEN}");

    let refusal = get(&[]);
    refusal.refused(401, "admin token");
    assert!(refusal.headers["www-authenticate"].starts_with("Bearer"));
    for wrong in [&TOKEN[1..], &TOKEN[..19], &format!("{TOKEN}0"), &TOKEN.to_uppercase()] {
        get(&[&format!("Authorization: Bearer {wrong}")]).refused(401, "is wrong");
    }
    assert_eq!(get(&[&bearer]).headers["cache-control"], "no-store");
    get(&[&bearer, "Host: broker.example", "X-Forwarded-For: 192.0.2.7"]).ok();

    get(&[&bearer, "Host: site.example"]).refused(403, "hosts in [http]");
    get(&[&bearer, "Host: localhost", "Origin: http://site.example"]).refused(403, "another site");
    get(&[&bearer, "Sec-Fetch-Site: cross-site", "Sec-Fetch-Dest: document"])
        .refused(403, "another");
    server.http.post("still.open", 1);
}

#[test]
fn a_sign_in_lasts_until_the_sign_out_or_a_new_token_and_no_secret_is_logged() {
    let folder = Folder::with("admin.token", TOKEN);
    folder.write("broker.toml", format!("log.level = 'protocol'\n{WITH_TOKEN}"));
    let mut server = Server::of(folder.start(&format!("--config broker.toml {PORTS}")));
    let (address, host) = (server.http.address, "Host: broker.example:8443");
    let sign_in = |token: &str, origin: &str| {
        let headers = [host, &format!("Origin: {origin}")];
        request(address, "POST /api/v1/sign-in", &headers, &json!({ "token": token }).to_string())
    };
    let cookie_for = |token| {
        let reply = sign_in(token, "http://broker.example:8443");
        let (cookie, terms) = reply.headers["set-cookie"].split_once("; ").unwrap();
        assert_eq!(terms, "Max-Age=43200; HttpOnly; SameSite=Strict");
        format!("Cookie: theme=dark; holdfast_8443=planted; {cookie}")
    };
    let is_in = |cookie: &str| {
        let standing = request(address, "GET /api/v1/sign-in", &[host, cookie], "").ok();
        let status = request(address, "GET /api/v1/dead-letters", &[host, cookie], "").status();
        assert_eq!(standing, json!({ "token_required": true, "signed_in": status == 200 }));
        status == 200
    };

    sign_in("a-wrong-guess", "http://broker.example:8443").refused(401, "is wrong");
    sign_in(TOKEN, "http://site.example").refused(403, "another site");
    assert!(
        sign_in(TOKEN, "https://broker.example:8443").headers["set-cookie"].ends_with("; Secure")
    );
    let (first, second) = (cookie_for(TOKEN), cookie_for(TOKEN));
    assert!(is_in(&first) && is_in(&second) && !first.contains(TOKEN));
    assert!(!is_in(&format!("Cookie: holdfast_8443={TOKEN}")));
    let neighbour = [host, &first, "Origin: http://broker.example:3000"];
    request(address, "POST /api/v1/sign-out", &neighbour, "").refused(403, "another site");

    let out = request(address, "POST /api/v1/sign-out", &[host, &first], "");
    assert!(out.headers["set-cookie"].starts_with("holdfast_8443=; Max-Age=0"));
    assert!(!is_in(&first) && is_in(&second));

    // Neither the same token nor a file that cannot be used changes anything.
    for contents in [TOKEN, "", "two\nlines"] {
        folder.write("admin.token", contents);
        reload(&mut server.process);
        assert!(is_in(&second) && !is_in("Cookie: none"), "{contents:?}");
    }
    let successor = "the-token-that-follows";
    folder.write("admin.token", successor);
    reload(&mut server.process);
    assert!(!is_in(&second) && is_in(&cookie_for(successor)));
    assert!(!is_in(&format!("Authorization: Bearer {TOKEN}")));

    let printed =
        server.process.stop().stderr + &folder.run("check --config broker.toml").succeeded().stdout;
    assert!(printed.contains("admin.token: it is empty") && printed.contains("admin_token_file"));
    for secret in [TOKEN, successor, "a-wrong-guess", "lines", second.rsplit('=').next().unwrap()] {
        assert!(!printed.contains(secret), "{secret} in {printed}");
    }
}

#[test]
fn a_token_file_that_cannot_be_used_stops_the_start_and_fails_the_check() {
    let long = vec![b'a'; 5000];
    for (contents, cause) in [
        (None, "No such file"),
        (Some(&b" \n"[..]), "is empty"),
        (Some(b"one\ntwo"), "one line"),
        (Some(b"caf\xe9"), "not UTF-8"),
        (Some(b"a\0b\0"), "not UTF-8"),
        (Some(&long), "longer than 4096"),
    ] {
        let folder = Folder::with("broker.toml", WITH_TOKEN);
        contents.inspect(|contents| folder.write("admin.token", contents));
        for command in ["", "check"] {
            let ended = folder.run(&format!("{command} --config broker.toml {PORTS}"));
            ended.failed_with(&["admin.token", cause]);
        }
    }
}

#[test]
fn posts_obey_passwords_and_acls_as_they_are_now() {
    for allow_anonymous in [false, true] {
        let folder = Folder::with(
            "acl",
            "topic write public\nuser pump\ntopic write plant/#\npattern write id/%c/#\npattern write own/%u",
        );
        folder.write("admin.token", TOKEN);
        folder.write("typed", "pass:word é");
        let mut passwd = folder.command("passwd passwords pump");
        Process::spawn(passwd.stdin(File::open(folder.path("typed")).unwrap()))
            .finish()
            .succeeded();
        let auth = "[auth]\npassword_file = 'passwords'\nacl_file = 'acl'";
        let keys = format!("{WITH_TOKEN}allow_anonymous = {allow_anonymous}\n{auth}");
        let mut server = Server::start(&folder, &keys);
        let post = |topic, headers: &[&str]| {
            request(server.http.address, "POST /messages", headers, &envelope(topic, 1))
        };
        let basic = |login| format!("Authorization: Basic {}", BASE64_STANDARD.encode(login));
        let (pump, bearer) = (basic("pump:pass:word é"), format!("Authorization: Bearer {TOKEN}"));

        post("plant/1", &[&pump]).acknowledged();
        post("plant/1", &[&pump, "Host: broker.example", "Via: 1.1 proxy"]).acknowledged();
        post("own/pump", &[&pump]).acknowledged();
        for topic in ["public", "id//1", "id/pump/1"] {
            post(topic, &[&pump]).refused(403, "ACL");
        }
        post("plant/1", &[&pump, "Origin: https://site.example"]).refused(403, "another site");
        for wrong in [basic("pump:guessed"), basic("valve:pass:word é"), basic("pump"), basic(":")]
        {
            assert_eq!(post("public", &[&wrong]).status(), 401);
        }
        for nobody in [&[][..], &[bearer.as_str()]] {
            if allow_anonymous {
                post("public", nobody).acknowledged();
                post("plant/1", nobody).refused(403, "ACL");
            } else {
                assert!(post("public", nobody).headers["www-authenticate"].starts_with("Basic"));
            }
        }
        request(server.http.address, "GET /metrics", &[&pump], "").refused(401, "admin token");
        let stats = request(server.http.address, "GET /api/v1/stats", &[&bearer], "").ok();
        assert_eq!(stats["posts_stored"], if allow_anonymous { 5 } else { 3 });
        assert_eq!(stats["refused"]["publish_forbidden"], if allow_anonymous { 5 } else { 3 });
        assert_eq!(stats["refused"]["http_credentials"], 4);

        folder.write("acl", "user pump\ntopic read plant/#\n");
        reload(&mut server.process);
        post("plant/1", &[&pump]).refused(403, "ACL");
        folder.run("passwd --delete passwords pump").succeeded();
        reload(&mut server.process);
        post("plant/1", &[&pump]).refused(401, "password is wrong");
        let log = server.process.stop().stderr;
        assert!(log.contains("refused an HTTP request") && !log.contains("guessed"), "{log}");
    }
}

#[test]
fn nobody_posts_to_the_brokers_own_topics() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, "");
    for topic in ["$SYS", "$SYS/broker/uptime", "\\u0024SYS/x", "$bridge/shore"] {
        assert_eq!(server.http.request("POST /messages", JSON, envelope(topic, 1)).status(), 403);
    }
    server.http.post("$SYSTEM", 1);
}

#[test]
fn https_serves_the_certificate_that_was_there_at_the_last_reload() {
    let folder = Folder::with("admin.token", TOKEN);
    let issue = |name: &str| {
        let issued = rcgen::generate_simple_self_signed([name.into()]).unwrap();
        folder.write("server.pem", issued.cert.pem());
        folder.write("server.key", issued.signing_key.serialize_pem());
        issued.cert.pem()
    };
    folder.write("first.pem", issue("127.0.0.1"));
    folder.write("broker.toml", format!("{WITH_TOKEN}cert = 'server.pem'\nkey = 'server.key'"));
    let mut process = folder.start(&format!("--config broker.toml {PORTS}"));
    let address = process.stderr.listening("https");
    let admin = |flags| folder.run(&format!("admin dead-letters --server {address} {flags}"));
    let (by_authority, by_settings) = ("--ca first.pem --token-file admin.token", "-c broker.toml");

    admin(by_authority).succeeded();
    admin(by_settings).succeeded();
    assert!(Client::new(address).try_post("in.plain.text", 1).is_err());

    issue("broker.example");
    admin(by_authority).succeeded();
    admin(by_settings).failed_with(&["not the cert in [http]", "SIGHUP"]);
    reload(&mut process);
    admin(by_authority).failed_with(&["invalid peer certificate"]);
    admin(by_settings).succeeded();
}
