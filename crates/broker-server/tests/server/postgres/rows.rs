//! What becomes a row, a dead letter, or a wait.

use mqtt_codec::Property;

use super::database::Database;
use super::{NUMBERS, writing_to};
use crate::fleet::{drained, failing_with, message, publish, publish_all};
use crate::http::{Server, wait_until};
use crate::process::Folder;

fn send(server: &mut Server, payloads: &[&str]) {
    publish_all(server.mqtt, payloads.iter().map(|payload| message("ship/1", *payload)));
    drained(server);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn keys_are_columns_and_values_take_their_types() {
    let database = Database::with(
        r#"CREATE SCHEMA "My Fleet" AUTHORIZATION holdfast;
           CREATE TABLE "My Fleet"."a;""b" (id int GENERATED ALWAYS AS IDENTITY, at timestamptz,
               exact numeric, whole bigint, doc jsonb, tags text[], grid int[], raw bytea, ok bool,
               "x""); --" text DEFAULT 'unset')"#,
    );
    let keys = "table = '\"My Fleet\".\"a;\"\"b\"'\ntransform = '.payload'";
    let folder = Folder::new();
    let mut server = Server::start(&folder, &writing_to(database.address(), keys));
    send(
        &mut server,
        &[
            r#"{"at": "2030-01-02T03:04:05.678+01:00", "exact": 0.12345678901234567890123, "ok": true}"#,
            r#"{"at": 1700000000.5, "whole": 9007199254740993, "x\"); --": null}"#,
            r#"{"doc": {"a": [1, "\t\\"]}, "tags": ["a,\"b", null, "선박"], "grid": [[1, 2.0], [3, 4]]}"#,
            r#"{"doc": "text", "raw": "hi", "x\"); --": "'); DROP TABLE x; --\t\\N\n\\."}"#,
            "{}",
        ],
    );
    let expected = [
        "1|2030-01-02 02:04:05.678+00|0.12345678901234567890123||||||t|unset",
        "2|2023-11-14 22:13:20.5+00||9007199254740993||||||",
        r#"3||||{"a": [1, "\t\\"]}|{"a,\"b",NULL,선박}|{{1,2},{3,4}}|||unset"#,
        "4||||\"text\"|||\\x6869||'); DROP TABLE x; --\t\\N\n\\.",
        "5|||||||||unset",
    ];
    assert_eq!(database.query(r#"TABLE "My Fleet"."a;""b" ORDER BY id"#), expected.join("\n"));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn with_no_transform_a_row_has_those_parts_of_the_message_that_have_columns() {
    let database = Database::with(
        "CREATE TABLE whole (time timestamptz NOT NULL, topic text, qos int, properties jsonb,
             payload jsonb, encoding text);
         CREATE TABLE raw (payload bytea); CREATE TABLE plain (payload text)",
    );
    let to = |table: &str| {
        let keys = format!("table = '{table}'");
        writing_to(database.address(), &keys).replace("'fleet'", &format!("'{table}'"))
    };
    let folder = Folder::new();
    let mut server = Server::start(&folder, &["whole", "raw", "plain"].map(to).concat());
    let json = message("ship/1", r#"{"a":1.50}"#).with([Property::ContentType("a/b")]);
    let others = [&b"hi"[..], b"null", b"\xff\0"].map(|payload| message("ship/1", payload));
    publish_all(server.mqtt, [json].into_iter().chain(others));
    wait_until(|| {
        server.http.list("dispatchers?").iter().all(|status| status["topics_behind"] == 0)
    });
    let expected = [
        r#"ship/1|1|{"content_type": "a/b"}|{"a": 1.50}|"#,
        r#"ship/1|1|{}|"hi"|"#,
        "ship/1|1|{}|null|",
        r#"ship/1|1|{}|"/wA="|base64"#,
    ];
    let whole = database.query("SELECT topic, qos, properties, payload, encoding FROM whole");
    assert_eq!(whole, expected.join("\n"));
    assert!(database.query("TABLE raw").ends_with("\\x6869\n\\x6e756c6c\n\\xff00"));
    assert_eq!(database.query("TABLE plain"), "{\"a\":1.50}\nhi\nnull");
    assert!(server.http.letters()[0].to_string().contains("is not UTF-8"));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn only_a_bad_row_is_a_dead_letter_and_a_devices_own_key_blocks_nothing() {
    let database = Database::with(
        "CREATE TABLE readings (id bigint GENERATED ALWAYS AS IDENTITY, note text, words tsvector,
             n int NOT NULL UNIQUE DEFERRABLE INITIALLY DEFERRED, twice int GENERATED ALWAYS AS (2 * n) STORED);
         ALTER TABLE readings RENAME TO away",
    );
    let (keys, folder) = ("table = 'readings'\ntransform = '.payload[]'", Folder::new());
    let mut server = Server::start(&folder, &writing_to(database.address(), keys));
    let bad = [
        (r#"{"n": "many"}"#, "in the column n"),
        (r#"{"n": 1.5}"#, "22P02"),
        ("{}", "23502"),
        (r#"{"n": 0}"#, "23505"),
        (r#"{"n": -1, "note": "a\u0000"}"#, "NUL"),
        (r#"{"n": -1, "words": "'"}"#, "in the column words"),
        (r#"{"n": -1, "twice": 1}"#, "generates its column"),
        (r#"{"n": -1, "payload": 1}"#, "has no column"),
        (r#"{"n) FROM PROGRAM 'true'; --": 1}"#, "has no column"),
        ("7", "must be an object"),
    ];
    // The table is away meanwhile, so that all of them meet in one batch.
    let payloads = bad.iter().zip(0..).flat_map(|((row, _), n)| {
        [format!(r#"[{{"n": {n}}}]"#), format!(r#"[{{"n": 10{n}}}, {row}]"#)]
    });
    publish_all(server.mqtt, payloads.map(|payload| message("ship/1", payload)));
    database.query("ALTER TABLE away RENAME TO readings");
    drained(&mut server);
    assert_eq!(database.numbers(), Vec::from_iter(0..10));
    let mut letters = server.http.letters();
    letters.sort_by_key(|letter| letter["message"]["content"][0]["n"].as_u64());
    assert_eq!(letters.len(), bad.len());
    for (letter, (_, cause)) in letters.iter().zip(bad) {
        assert!(letter.to_string().contains(cause), "{cause} in {letter}");
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_missing_table_column_or_privilege_is_named_and_waited_for() {
    let database = Database::with("REVOKE CREATE ON SCHEMA public FROM holdfast, public");
    let (folder, settings) = (Folder::new(), writing_to(database.address(), NUMBERS));
    // Each start is quicker than the growing wait between attempts.
    let fails_with = |cause| failing_with(&mut Server::start(&folder, &settings), cause);
    let mut server = Server::start(&folder, &settings);
    failing_with(&mut server, "the table readings does not exist");
    publish(server.mqtt, 0..20);
    server.kill();

    database.query("CREATE UNLOGGED TABLE readings (id bigint GENERATED ALWAYS AS IDENTITY)");
    fails_with("public.readings is unlogged");
    database.query("ALTER TABLE readings SET LOGGED; REVOKE INSERT ON readings FROM holdfast");
    fails_with("public.readings does not grant INSERT");
    database.query("GRANT INSERT ON readings TO holdfast");
    database.query(fails_with("may not create").split_once("made with: ").unwrap().1);

    let mut server = Server::start(&folder, &settings);
    failing_with(&mut server, "the table public.readings has no column \"n\"");
    database.query("ALTER TABLE readings ADD n int");
    assert_eq!(drained(&mut server)["dead_letters"], 0);
    database.assert_has_once(0..20);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_trigger_can_refuse_a_row_but_a_spent_sequence_is_waited_for() {
    let database = Database::with(
        "CREATE TABLE readings (id int GENERATED ALWAYS AS IDENTITY (MAXVALUE 2), n int);
         SELECT setval('readings_id_seq', 2);
         CREATE FUNCTION judge() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             ASSERT new.n <> 1;
             IF new.n = 2 THEN RAISE 'no' USING ERRCODE = 'HF001'; END IF;
             RETURN new;
         END $$;
         CREATE TRIGGER judge BEFORE INSERT ON readings FOR EACH ROW EXECUTE FUNCTION judge()",
    );
    let folder = Folder::new();
    let mut server = Server::start(&folder, &writing_to(database.address(), NUMBERS));
    publish(server.mqtt, 0..4);
    failing_with(&mut server, "reached maximum value");
    database.query("ALTER TABLE readings ALTER id SET MAXVALUE 1000");
    assert_eq!(drained(&mut server)["dead_letters"], 2);
    assert_eq!(database.query("SELECT n FROM readings ORDER BY n"), "0\n3");
}
