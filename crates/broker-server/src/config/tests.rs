use std::time::Duration;

use super::*;
use crate::logging::Target;

const EVERY_KEY: &str = r#"
[storage]
data_dir = "store"
segment_max_bytes = 1_048_577
sync = "always"

[mqtt]
max_packet_bytes = "1.5 MiB"
max_inflight = 7
receive_maximum = 65535
max_pending_bytes = "2MB"
max_queue_depth = 9
max_topic_levels = 0x10
topic_alias_maximum = 0
connect_timeout = "1500ms"
will_grace = "1m 30s"
session_expiry = "45d"
max_total_pending_bytes = 11
max_total_unfinished_bytes = 12
max_subscriptions = 13
max_publish_rate = 14
max_connections = 15
max_connections_per_address = 16
max_greeting_bytes = 17
sys_interval = "off"

[auth]
password_file = "passwords"
acl_file = "/acl"
allow_anonymous = false

[log]
level = "protocol"
format = "json"

[http]
listen = "[::1]:9000"

[[listener]]
url = "tcp://localhost"

[[listener]]
url = "ws://127.0.0.1:2000/mqtt"
origins = ["https://app.example"]

[[listener]]
url = "tls://localhost"
cert = "cert"
key = "key"
client_ca = "ca"
client_crl = "crl"
client_cert_optional = true
cert_as_user = true
proxy_protocol = true
max_tls_record_bytes = "1KiB"
"#;

const HROTTI: &str = r#"{
  "maxQueueDepth": 25,
  "listeners": {
    "plain": { "url": "tcp://127.0.0.1:1884" },
    "browser": { "url": "ws://127.0.0.1:2001/mqtt" }
  },
  "logging": { "info": "stderr", "protocol": "stdout", "error": "discard" }
}
"#;

fn toml(text: &str) -> Result<Config, String> {
    load(toml_file::read, "/etc/holdfast/broker.toml", text)
}

fn json(text: &str) -> Result<Config, String> {
    load(hrotti::read, "/etc/holdfast/config.json", text)
}

fn load(
    read: fn(&mut Config, &Source) -> Result<(), ConfigError>,
    path: &str,
    text: &str,
) -> Result<Config, String> {
    let mut config = Config::default();
    let text = broker_runtime::text::decode(text.as_bytes()).unwrap().into();
    read(&mut config, &Source::new(path.into(), text)).map_err(|error| error.to_string())?;
    Ok(config)
}

fn urls(config: &Config) -> Vec<String> {
    config.listeners.iter().map(|listener| listener.url.to_string()).collect()
}

#[track_caller]
fn assert_refused(result: Result<Config, String>, expected: &str) {
    let error = result.err().unwrap_or_else(|| panic!("accepted, but expected {expected}"));
    assert!(error.starts_with("/etc/holdfast/") && error.contains(expected), "{error}");
}

#[test]
fn every_key_reaches_its_setting() {
    let config = toml(EVERY_KEY).unwrap();
    assert_eq!(config.storage.data_dir, Path::new("/etc/holdfast/store"));
    assert_eq!(config.storage.log.segment_max_bytes, 1_048_577);
    let mqtt = &config.mqtt;
    assert_eq!((mqtt.max_packet_bytes, mqtt.max_pending_bytes), (1_572_864, 2_000_000));
    assert_eq!((mqtt.max_inflight.get(), mqtt.receive_maximum.get()), (7, 65535));
    assert_eq!((mqtt.max_queue_depth.unwrap().get(), mqtt.max_topic_levels.get()), (9, 16));
    assert_eq!(mqtt.topic_alias_maximum, 0);
    assert_eq!(mqtt.connect_timeout, Duration::from_millis(1500));
    assert_eq!(mqtt.will_grace, Duration::from_secs(90));
    assert_eq!(mqtt.session_expiry, Some(Duration::from_hours(45 * 24)));
    assert_eq!((config.log.level, config.log.format), (Level::TRACE, LogFormat::Json));
    assert_eq!(config.http.as_ref().unwrap().to_string(), "[::1]:9000");
    assert_eq!(
        urls(&config),
        ["tcp://localhost:1883", "ws://127.0.0.1:2000/mqtt", "tls://localhost:8883"]
    );
    assert_eq!((mqtt.max_total_pending_bytes, mqtt.max_total_unfinished_bytes), (11, 12));
    assert_eq!((mqtt.max_subscriptions, mqtt.max_publish_rate.unwrap().get()), (13, 14));
    let mut limits = ConnectionLimits::default();
    (limits.max_connections, limits.max_connections_per_address) = (15, 16);
    limits.max_greeting_bytes = 17;
    assert_eq!((config.limits, mqtt.sys_interval), (limits, None));
    let file = |name| Some(Path::new("/etc/holdfast").join(name));
    assert_eq!(
        (&config.auth.password_file, &config.auth.acl_file),
        (&file("passwords"), &file("/acl"))
    );
    let mut tls = ListenerSettings::default();
    (tls.cert, tls.key, tls.client_ca, tls.client_crl) =
        (file("cert"), file("key"), file("ca"), file("crl"));
    (tls.client_cert_optional, tls.cert_as_user, tls.proxy_protocol) = (true, true, true);
    tls.max_tls_record_bytes = Some(1024);
    assert_eq!(config.listeners[2].settings, tls);
    assert!(config.warnings().is_empty());
}

#[test]
fn printed_settings_load_to_the_same_values() {
    let others = "storage = { memory = true, data_dir = '/a \"b\"\\c' }\nhttp.listen = 'off'";
    for text in [EVERY_KEY, others] {
        let first = toml(text).unwrap();
        let second = toml(&first.to_toml()).unwrap();
        let values = |config: &Config| {
            let Config { storage, mqtt, limits, auth, log, http, listeners, .. } = config;
            format!("{storage:?} {mqtt:?} {limits:?} {auth:?} {log:?} {http:?} {listeners:?}")
        };
        assert_eq!(values(&first), values(&second));
    }
}

#[test]
fn empty_files_mean_the_defaults() {
    assert_eq!(toml("").unwrap().to_toml(), Config::default().to_toml());
    for text in ["", "{}", r#"{"maxQueueDepth": null, "logging": null, "auth": null}"#] {
        let config = json(text).unwrap();
        assert_eq!(config.mqtt.max_queue_depth.unwrap().get(), 100);
        let Targets { info, error, debug, protocol } = config.log.targets;
        assert_eq!([info, error], [Target::Stdout, Target::Stderr]);
        assert_eq!([debug, protocol], [Target::Discard; 2]);
        assert!(config.http.is_none() && config.listeners.is_empty());
    }
}

#[test]
fn files_load_as_editors_save_them() {
    let saves: [fn(&str) -> String; 4] = [
        |text| format!("\u{feff}{text}"),
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")),
        |text| text.replace('\n', " \t\n\n\t"),
        |text| text.trim().to_owned(),
    ];
    for save in saves {
        assert_eq!(toml(&save(EVERY_KEY)).unwrap().to_toml(), toml(EVERY_KEY).unwrap().to_toml());
        assert_eq!(json(&save(HROTTI)).unwrap().to_toml(), json(HROTTI).unwrap().to_toml());
    }
    assert_refused(toml("\u{feff}[mqtt]\r\n\r\nx = 1\r\n"), ":3: mqtt.x: unknown key");
}

#[test]
fn a_wrong_value_is_refused_with_its_line_key_and_cause() {
    for (section, key, value, cause) in [
        ("mqtt", "max_inflight", "0", "must be from 1 to 65535"),
        ("mqtt", "max_inflight", "65536", "must be from 1 to 65535"),
        ("mqtt", "max_inflight", "'10'", "expected a whole number without quotes, found string"),
        ("mqtt", "topic_alias_maximum", "-1", "must be from 0 to 65535"),
        ("mqtt", "max_queue_depth", "0", "must be from 1 to 4294967295"),
        ("mqtt", "max_packet_bytes", "'256MiB'", "must be from 16B to 268435455B"),
        ("mqtt", "max_packet_bytes", "'1,5MiB'", "\"1,5MiB\" is not a number of bytes or a size"),
        ("mqtt", "max_pending_bytes", "1.5", "expected a number of bytes or a size"),
        ("mqtt", "connect_timeout", "10", "expected a duration with its unit"),
        ("mqtt", "connect_timeout", "'10'", "\"10\" is not a duration with its unit"),
        ("mqtt", "connect_timeout", "'0s'", "must be from 1ms to 1d"),
        ("mqtt", "session_expiry", "'200years'", "must be from 1s to 36500d"),
        ("storage", "segment_max_bytes", "64", "must be from 4KiB to 1GiB"),
        ("storage", "data_dir", "''", "the path is empty"),
        ("storage", "data_dir", "'~/data'", "only a shell expands ~"),
        (
            "storage",
            "sync",
            "'never'",
            "\"never\" is not a duration with its unit, such as \"30s\", or \"always\"",
        ),
        ("log", "level", "'loud'", "\"loud\" is not one of error, warn, info, debug, protocol"),
        ("http", "listen", "'localhost'", "cannot listen on \"localhost\": the port is missing"),
    ] {
        let text = format!("# A comment.\n[{section}]\n{key} = {value}\n");
        assert_refused(toml(&text), &format!("broker.toml:3: {section}.{key}: {cause}"));
    }
}

#[test]
fn a_wrong_shape_is_refused_with_a_hint() {
    for (text, expected) in [
        ("[mqtt]\nz = 1\na = 1", ":2: mqtt.z: unknown key; this section has max_packet_bytes, "),
        ("[mqqt]", ":1: mqqt: unknown key; the sections are [storage], "),
        ("data_dir = 'x'", ":1: data_dir: unknown key here; it belongs in [storage]"),
        ("[[log]]", ":1: log: write this as [log]"),
        ("[listener]\nurl = 'tcp://a'", ":1: listener: write each listener as [[listener]]"),
        ("[[listener]]\nurl = 'tcp://a'\n[[listener]]", ":3: listener.url: this key is missing"),
        ("[mqtt]\nmax_packet_bytes = 64MiB", ":2: max_packet_bytes: "),
        ("[log]\nlevel = 'info'\nlevel = 'warn'", ":3: level: not valid TOML: duplicate key"),
        (HROTTI, ":1: this is JSON, not TOML; Hrotti's file is read with -conf"),
    ] {
        assert_refused(toml(text), expected);
    }
}

#[test]
fn a_secret_of_the_wrong_type_or_in_the_wrong_place_is_not_quoted() {
    for (text, expected) in [
        ("[[bridge]]\npassword = 1234", ":2: bridge.password: expected a string"),
        ("[[bridge]]\npassword = 123456789012345678901234", ":2: bridge.password: expected a"),
        ("[[bridge]]\npasword = '1234'", ":2: bridge.pasword: unknown key; this section has"),
        ("[[dispatcher]]\nheaders = 'Key: 1234'", ":2: dispatcher.headers: expected a table"),
        ("[[dispatcher]]\nheaders.Key = 1234", ":2: dispatcher.headers: expected a string"),
        ("bridge = ['tcp://ship:1234@shore']", ":1: bridge: write each bridge as [[bridge]]"),
        ("auth = '1234'", ":1: auth: write this as [auth]"),
    ] {
        assert!(!toml(text).is_err_and(|error| error.contains("1234")), "{text}");
        assert_refused(toml(text), expected);
    }
}

#[test]
fn a_syntax_error_names_its_real_cause() {
    let no_break = "this line has a no-break space (U+00A0)";
    for (text, line, cause) in [
        ("[storage]\ndata_dir\u{a0}= 'a'", 2, no_break),
        ("[storage]\ndata_dir =\u{a0}'a'", 2, no_break),
        ("[storage]\r\n\u{a0}\r\n", 2, no_break),
        ("[log]\u{200b}", 1, "this line has a zero-width space (U+200B)"),
        ("storage.data_dir = 'a\u{a0}b # \u{a0}", 1, "invalid literal string"),
        ("```toml\n[log]\n```", 1, "this line is a Markdown code fence"),
        ("# Mosquitto\nlistener 1883", 2, "key with no value"),
    ] {
        assert_refused(toml(text), &format!("broker.toml:{line}: "));
        assert_refused(toml(text), &format!("not valid TOML: {cause}"));
    }
    for (text, line, cause) in [
        ("{\n\"maxQueueDepth\":\u{a0}1}", 2, no_break),
        ("{\r\n\"é\": 1,\r\n\r\n}", 2, "it allows no trailing comma"),
        ("{\"a\": [1, ]}", 1, "it allows no trailing comma"),
        ("```json\n{}\n```", 1, "this line is a Markdown code fence"),
        ("// mine\n{}", 1, "it allows no comments"),
        ("{\n\"a\": 1 /* mine */}", 2, "it allows no comments"),
        ("{}\n# mine", 2, "it allows no comments"),
        ("{\"a\": \"#", 1, "EOF while parsing a string"),
    ] {
        assert_refused(json(text), &format!("config.json:{line}: not valid JSON: {cause}"));
    }
    assert_refused(
        json(EVERY_KEY),
        ":1: this is TOML, not Hrotti's JSON; it is read with --config",
    );
}

#[test]
fn a_syntax_error_in_mmmqs_file_names_its_real_cause() {
    for (text, cause) in [("// mine\n[]", "it allows no comments"), ("", "the file is empty")] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let error = mmmq::read_dispatchers(file.path()).unwrap_err().to_string();
        assert!(error.ends_with(&format!(":1: not valid JSON: {cause}")), "{error}");
    }
}

#[test]
fn a_listener_key_that_would_have_no_effect_is_refused() {
    for (keys, cause) in [
        ("url = 'tls://a'", "TLS needs a cert and a key"),
        ("url = 'wss://a', cert = 'c'", "TLS needs a cert and a key"),
        ("url = 'tcp://a', cert = 'c', key = 'k'", "need a tls:// or wss:// URL"),
        ("url = 'ws://a', client_ca = 'c'", "need a tls:// or wss:// URL"),
        ("url = 'tls://a', cert = 'c', key = 'k', cert_as_user = true", "need a client_ca"),
        ("url = 'tls://a', cert = 'c', key = 'k', client_crl = 'r'", "need a client_ca"),
    ] {
        assert_refused(toml(&format!("listener = [{{ {keys} }}]")), cause);
    }
}

#[test]
fn a_broker_that_is_more_open_or_more_shut_than_it_looks_is_warned_about() {
    let certified = "url = 'tls://a', cert = 'c', key = 'k', client_ca = 'a'";
    let open = "allow_anonymous = true";
    for (auth, listener, warning) in [
        ("password_file = 'p'", "url = 'tcp://a'", None),
        ("password_file = 'p', allow_anonymous = true", "url = 'tcp://a'", Some("anonymous")),
        ("", "url = 'tcp://localhost', proxy_protocol = true", Some("only this machine")),
        (open, "url = 'tcp://localhost', proxy_protocol = true", Some("anonymous")),
        (open, "url = 'ws://localhost'", Some("any site's web page")),
        (open, "url = 'ws://localhost', origins = []", None),
        ("", certified, None),
        ("", &format!("{certified}, client_cert_optional = true"), None),
        (open, &format!("{certified}, client_cert_optional = true"), Some("anonymous")),
        ("acl_file = 'a'", certified, Some("the ACL takes user names on trust")),
        ("acl_file = 'a'", &format!("{certified}, cert_as_user = true"), None),
        ("allow_anonymous = false", certified, Some("no client can connect")),
    ] {
        let text = format!("auth = {{ {auth} }}\nlistener = [{{ {listener} }}]");
        let warnings = toml(&text).unwrap().warnings().concat();
        assert!(warning.map_or(warnings.is_empty(), |start| warnings.starts_with(start)), "{text}");
    }
}

#[test]
fn only_what_a_reload_cannot_change_is_said_to_need_a_restart() {
    let changed = |from: &str, to: &str| {
        assert!(EVERY_KEY.contains(from));
        let new = toml(&EVERY_KEY.replace(from, to)).unwrap();
        toml(EVERY_KEY).unwrap().keys_that_need_a_restart(&new).join(", ")
    };
    assert_eq!(changed("max_inflight = 7", "max_inflight = 8"), "mqtt.max_inflight");
    assert_eq!(changed("session_expiry", "# "), "mqtt.session_expiry");
    assert_eq!(changed("cert_as_user", "# "), "listener tls://localhost:8883");
    assert_eq!(
        changed("2000/", "1/"),
        "listener ws://127.0.0.1:1/mqtt, listener ws://127.0.0.1:2000/mqtt"
    );
    for key in ["max_connections", "acl_file", "client_crl", "client_cert_optional"] {
        assert_eq!(changed(key, "# "), "");
    }
}

#[test]
fn hrottis_keys_match_in_any_case() {
    let shouted = ["maxQueueDepth", "listeners", "url", "logging", "info", "protocol", "error"]
        .iter()
        .fold(HROTTI.to_owned(), |text, key| text.replace(key, &key.to_uppercase()));
    for text in [HROTTI, &shouted] {
        let config = json(text).unwrap();
        assert_eq!(config.mqtt.max_queue_depth.unwrap().get(), 25);
        assert_eq!(urls(&config), ["tcp://127.0.0.1:1884", "ws://127.0.0.1:2001/mqtt"]);
        let Targets { info, protocol, error, .. } = config.log.targets;
        assert_eq!([info, protocol, error], [Target::Stderr, Target::Stdout, Target::Discard]);
        assert_eq!(config.log.level, Level::TRACE);
        assert!(config.warnings().is_empty());
    }
}

#[test]
fn what_hrotti_ignores_is_warned_about() {
    let config = json(
        r#"{"comment": "x", "maxQueueDepth": 0,
            "listeners": {"a": {"url": "tcp://localhost:1", "tls": true},
                          "a": {"url": "tcp://localhost:2"}},
            "logging": {"info": "syslog", "trace": "stdout"}}"#,
    )
    .unwrap();
    let expected = [
        "1: comment: unknown key, ignored",
        "1: maxQueueDepth: 0 means the default",
        "2: listeners.a.tls: unknown key, ignored",
        "3: listeners.a: this replaces an earlier listener of the same name",
        "4: logging.info: not stdout, stderr or discard, so the default applies",
        "4: logging.trace: unknown key, ignored",
    ];
    assert_eq!(config.warnings(), expected.map(|line| format!("/etc/holdfast/config.json:{line}")));
    assert_eq!(config.mqtt.max_queue_depth.unwrap().get(), 100);
    assert_eq!(config.log.targets.info, Target::Stdout);
    assert_eq!(urls(&config), ["tcp://localhost:2"]);
}

#[test]
fn a_wrong_hrotti_file_is_refused_with_its_line_and_key() {
    for (from, to, expected) in [
        ("25", "-1", ":2: maxQueueDepth: expected a whole number"),
        ("25", "\"25\"", ":2: maxQueueDepth: expected a whole number"),
        ("ws://", "http://", ":5: listeners.browser.url: cannot listen on \"http://"),
        ("\"url\": \"tcp", "\"uri\": \"tcp", ":4: listeners.plain: this listener has no \"url\""),
        ("\"discard\" }", "\"discard\" ", ":9: not valid JSON: EOF"),
        (HROTTI, "[]", ":1: expected an object"),
    ] {
        assert_refused(json(&HROTTI.replace(from, to)), expected);
    }
}

#[test]
fn hrottis_auth_section_is_open_only_if_it_says_so() {
    let auth = |text: &str| json(&format!(r#"{{"Auth": {text}}}"#)).unwrap().auth;
    for open in [r#"{"allowAnonymous": true}"#, r#"{"ALLOWANONYMOUS": true, "allowed": []}"#] {
        assert!(auth(open).is_open() && auth(open).listed.is_none(), "{open}");
    }
    for locked in [
        "{}",
        r#"{"allowAnonymous": false}"#,
        r#"{"allowAnonymous": true, "AllowAnonymous": false}"#,
        r#"{"allowed": [{"USERNAME": "ship", "Password": "x", "pubTopics": null}]}"#,
    ] {
        assert!(!auth(locked).allows_anonymous(), "{locked}");
    }
}

#[test]
fn a_doubtful_auth_section_is_refused_without_quoting_a_password() {
    for (auth, cause) in [
        (r#"{"allowAnonymous": true, "allowed": [{SHIP}]}"#, "cannot be combined"),
        (r#"{"allowed": [{SHIP}]}, "auth": {"allowAnonymous": true}"#, "cannot be combined"),
        (r#"{"allowAnonymous": true, "denied": ["ship"]}"#, "auth.denied: unknown key"),
        (r#"{"allowed": [{SHIP}, {SHIP}]}"#, "auth.allowed[1]: there is another user"),
        (r#"{"allowed": [{"password": "hunter2"}]}"#, "needs a username and a password"),
        (r#"{"allowed": [{"password": ["hunter2"]}]}"#, "password: expected a string"),
        (r#"{"allowed": [{SHIP, "subTopics": ["a/#/b"]}]}"#, "subTopics: cannot use the filter"),
    ] {
        let auth = auth.replace("SHIP", r#""username": "ship", "password": "hunter2""#);
        let result = json(&format!(r#"{{"auth": {auth}}}"#));
        assert!(!result.as_ref().is_err_and(|error| error.contains("hunter2")));
        assert_refused(result, cause);
    }
}
