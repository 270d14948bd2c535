//! The OpenAPI description against what is served.

use anyhow::ensure;
use mqtt_codec::{QoS, Version};
use serde_json::{Value, json};

use super::Busy;
use crate::http::Server;
use crate::http::client::{Client, JSON};
use crate::mqtt::{Login, Publication};
use crate::process::Folder;

const METHODS: [&str; 5] = ["get", "post", "put", "patch", "delete"];

struct Description(Value);

impl Description {
    fn of(server: &mut Server) -> Self {
        Self(server.http.api("GET", "openapi.json").ok())
    }

    /// Each path and method, with its operation.
    fn operations(&self) -> impl Iterator<Item = (&String, &String, &Value)> {
        self.0["paths"].as_object().unwrap().iter().flat_map(|(path, methods)| {
            methods
                .as_object()
                .unwrap()
                .iter()
                .map(move |(method, operation)| (path, method, operation))
        })
    }

    fn resolve<'a>(&'a self, part: &'a Value) -> &'a Value {
        part["$ref"].as_str().map_or(part, |place| self.0.pointer(&place[1..]).expect(place))
    }

    fn check(&self, schema: &Value, value: &Value, place: &str) {
        self.validate(schema, value, place).unwrap_or_else(|fault| panic!("{fault}"));
    }

    /// Stricter than a validator: a field that is not described is a fault, and so is an empty list,
    /// which would leave its items unchecked.
    fn validate(&self, schema: &Value, value: &Value, place: &str) -> anyhow::Result<()> {
        let schema = self.resolve(schema);
        if let Some(choices) = schema["oneOf"].as_array() {
            let faults =
                choices.iter().filter_map(|choice| self.validate(choice, value, place).err());
            let faults = Vec::from_iter(faults.map(|fault| fault.to_string()));
            ensure!(faults.len() + 1 == choices.len(), "{place} must fit one choice: {faults:?}");
            return Ok(());
        }
        let is_of = |kind: &Value| match kind.as_str().unwrap() {
            "null" => value.is_null(),
            "boolean" => value.is_boolean(),
            "integer" => value.is_u64() || value.is_i64() && schema["minimum"].is_null(),
            "number" => value.is_number(),
            "string" => value.is_string(),
            "array" => value.as_array().is_some_and(|items| !items.is_empty()),
            "object" => value.is_object(),
            other => panic!("{place}: no type is called {other}"),
        };
        let fits = match &schema["type"] {
            Value::Null => {
                let mut keys = schema.as_object().into_iter().flat_map(|schema| schema.keys());
                assert!(keys.all(|key| key == "description"), "{place}: cannot check {schema}");
                return Ok(());
            }
            Value::Array(kinds) => kinds.iter().any(is_of),
            kind => is_of(kind),
        };
        let is_listed = schema["enum"].as_array().is_none_or(|choices| choices.contains(value));
        ensure!(fits && is_listed, "{place}: {value} is no {schema}");
        for item in value.as_array().into_iter().flatten() {
            self.validate(&schema["items"], item, place)?;
        }
        for name in schema["required"].as_array().into_iter().flatten() {
            ensure!(value.get(name.as_str().unwrap()).is_some(), "{place} lacks {name}");
        }
        let others = schema.get("additionalProperties").filter(|others| others.is_object());
        for (name, field) in value.as_object().into_iter().flatten() {
            match schema["properties"].get(name).or(others) {
                Some(property) => self.validate(property, field, &format!("{place}.{name}"))?,
                None => ensure!(schema["properties"].is_null(), "{place}.{name} is not described"),
            }
        }
        Ok(())
    }
}

#[test]
fn every_operation_answers_as_it_is_described() {
    let mut busy = Busy::start();
    let description = Description::of(&mut busy.server);
    busy.server.publish([super::message("kept", "1").retained()]);
    let mut site = Login::persistent(Version::V5, "ship").open(busy.server.mqtt);
    let report = json!(["shore", "satellite", [1, 2], [9, 0, 1, 1, 0], [["default", 1, 1, 1]], 1]);
    site.publish(&Publication::new("$bridge/report", report.to_string(), QoS::AtMostOnce));
    site.ping();
    let letters = busy.server.http.letters();
    let waiting = busy.server.items("backlogs show session pump").remove(0)["offset"].take();
    let posted = json!({ "topic": { "name": "a" }, "content": 1 });
    let mut operations = Vec::from_iter(description.operations());
    operations.sort_by_key(|(path, method, _)| (*method != "get", !path.contains("{id}")));

    for (path, method, operation) in operations {
        let id = operation["operationId"].as_str().unwrap();
        let (query, body) = match id {
            "backup" | "exportMessages" => continue,
            _ if path.starts_with("/api/v1/cluster") => continue,
            "post" | "postAsMmmq" => ("", Some(posted.clone())),
            "signIn" => ("", Some(json!({ "token": "any" }))),
            "disconnectClient" => ("", Some(json!({ "client_id": "panel" }))),
            "showLoss" => ("", Some(json!({ "client_id": "worker" }))),
            "dropSession" => ("", Some(json!({ "client_id": "pump" }))),
            "publish" => ("", Some(json!({ "topic": "a", "payload": "1", "qos": 2 }))),
            "readRetained" => ("", Some(json!({ "topic": "kept" }))),
            "listMessages" => ("filter=pump/1", None),
            "showBacklog" => ("", Some(json!({ "kind": "session", "name": "pump", "raw": true }))),
            "skipMessage" => {
                ("", Some(json!({ "kind": "session", "name": "pump", "offset": waiting })))
            }
            "rewindReader" => {
                ("", Some(json!({ "kind": "session", "name": "pump", "position": "-1h" })))
            }
            "countRetained" | "purgeRetained" => ("", Some(json!({ "filter": "old/#" }))),
            "listGroups" => ("search=crew", None),
            "deleteRetained" => ("", Some(json!({ "topic": "state" }))),
            "showTopic" => ("topic=state", None),
            "trace" => ("client_id=panel", None),
            "listSubscriptions" => ("client_id=pump", None),
            "listSessions" => ("prefix=pump", None),
            "countDeadLetters"
            | "replayDeadLetters"
            | "purgeDeadLetters"
            | "dropDispatcherByQuery" => ("dispatcher=orders", None),
            _ => ("", None),
        };
        let letter = letters[usize::from(method == "delete")]["id"].to_string();
        let path = path.replace("{id}", &letter).replace("{name}", "orders");
        let mut ask = |query: &str, body: &str| {
            busy.server.http.request(
                &format!("{} {path}?{query}", method.to_uppercase()),
                JSON,
                body,
            )
        };

        for parameter in operation["parameters"].as_array().into_iter().flatten() {
            if parameter["in"] == "query" {
                let reply = ask(&format!("{}=1", parameter["name"].as_str().unwrap()), "");
                assert!(!reply.body.contains("unknown field"), "{id}: {reply:?}");
            }
        }
        assert_eq!(operation.get("requestBody").is_some(), body.is_some(), "{id}");
        if let Some(body) = &body {
            let schema = &operation["requestBody"]["content"]["application/json"]["schema"];
            description.check(schema, body, id);
        }
        let reply = ask(query, &body.map(|body| body.to_string()).unwrap_or_default());
        assert_eq!(reply.status(), 200, "{id}: {reply:?}");
        let media_type = reply.headers["content-type"].split(';').next().unwrap();
        let content = operation["responses"]["200"]["content"].get(media_type).expect(id);
        if media_type == "application/json" {
            description.check(&content["schema"], &reply.json(), id);
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_follower_answers_as_is_described_for_the_cluster_and_for_all_that_it_relays() {
    let mut cluster = crate::cluster::Cluster::new("").started();
    let [_, follower, other] = cluster.leader();
    let server = cluster.node(follower);
    let description = Description::of(server);
    let folder = Folder::new();
    let mut single = Server::start(&folder, "");
    for (path, method, operation) in description.operations() {
        let json = |part: &Value| part["content"]["application/json"]["schema"].clone();
        let id = operation["operationId"].as_str().unwrap();
        let body = match id {
            "showCluster" => json!({}),
            "addNode" => json!({ "node": 4, "address": "nowhere", "replaces": 3 }),
            "removeNode" => json!({ "node": other + 1 }),
            _ if method != "get" || id == "backup" => continue,
            _ => {
                let status = |server: &mut Server| {
                    server
                        .http
                        .request(&format!("GET {}", path.replace("{id}", "1")), JSON, "")
                        .status()
                };
                assert_eq!(status(server), status(&mut single), "{id}");
                continue;
            }
        };
        description.check(&json(&operation["requestBody"]), &body, id);
        let reply = server.http.request(
            &format!("{} {path}", method.to_uppercase()),
            JSON,
            if method == "get" { String::new() } else { body.to_string() },
        );
        if id == "addNode" {
            reply.refused(409, "HOST:PORT");
        } else {
            description.check(&json(&operation["responses"]["200"]), &reply.ok(), id);
        }
    }
}

#[test]
fn only_the_described_methods_are_served_and_each_is_guarded_as_described() {
    let folder = Folder::with("admin.token", "3f9c1d7e5b2a48f0a6c4");
    let mut server = Server::start(&folder, "http.admin_token_file = 'admin.token'");
    let description = Description::of(&mut server);
    let refusal =
        &description.0["components"]["responses"]["Refusal"]["content"]["application/json"];
    for (path, methods) in description.0["paths"].as_object().unwrap() {
        for method in METHODS {
            let route = format!("{} {}", method.to_uppercase(), path.replace(['{', '}'], ""));
            let ask = |headers| Client::new(server.http.address).request(&route, headers, "");
            let reply = ask(JSON);
            let Some(operation) = methods.get(method) else {
                assert_eq!(reply.status(), 405, "{route}");
                continue;
            };
            assert_ne!(reply.status(), 405, "{route}");
            assert_eq!(reply.status() == 401, operation.get("security").is_none(), "{route}");

            let reply = ask("Host: localhost\r\nOrigin: https://site.example\r\n");
            reply.refused(403, "another site");
            description.check(&refusal["schema"], &reply.json(), &route);
        }
    }
}
