//! What an operator should know before relying on the settings.

use broker_core::Position;
use broker_core::dispatch::Start;

use super::format::show_duration;
use super::{Config, Listener};

impl Config {
    pub(crate) fn warnings(&self) -> Vec<String> {
        let mut warnings = self.ignored.clone();
        warnings.extend(self.access_warnings());
        warnings.extend(self.http_warnings());
        warnings.extend(self.cluster_warnings());
        warnings.extend(self.history_warnings());
        warnings.extend(self.bridges.iter().flat_map(broker_connectors::bridge::Bridge::warnings));
        if self.storage.memory {
            warnings.push("running in memory: nothing will survive a restart".into());
        } else if let Some(interval) = self.storage.log.sync_interval {
            let interval = show_duration(interval);
            warnings.push(format!(
                "syncing every {interval}: a power cut can lose that much of what was acknowledged"
            ));
        }
        warnings
    }

    fn http_warnings(&self) -> Vec<String> {
        let Some(address) = self.http.as_ref().filter(|address| !address.is_loopback()) else {
            return Vec::new();
        };
        let (settings, mut warnings) = (&self.http_settings, Vec::new());
        let scheme = if settings.cert.is_some() { "https" } else { "http" };
        if settings.allow_anonymous {
            warnings.push(format!("anybody who can reach {scheme}://{address} can post messages"));
        }
        if settings.admin_token_file.is_some() && settings.cert.is_none() {
            warnings.push(format!(
                "the admin token reaches http://{address} unencrypted; set cert and key in [http]"
            ));
        }
        warnings
    }

    fn history_warnings(&self) -> Vec<String> {
        let (histories, mut warnings) = (&self.mqtt.history, Vec::new());
        if self.storage.memory && histories.iter().any(|history| history.max_bytes.is_none()) {
            warnings.push("a [[history]] without max_bytes can take all memory".into());
        }
        for filter in histories.iter().flat_map(|history| &history.filters) {
            let (text, events) = (filter.as_str(), mqtt_codec::Filter::new("$SYS/events/#"));
            let has_events =
                events.is_ok_and(|events| events.intersection(filter.as_filter()).is_some());
            if text.contains('*') {
                warnings.push(format!(
                    "the history's filter {text:?} takes * literally; MQTT's wildcards are + and #"
                ));
            } else if text.starts_with("$SYS") && !has_events {
                warnings.push(format!("the history's filter {text:?} keeps none of the broker's messages; events are under $SYS/events/"));
            }
        }
        for dispatcher in self.dispatchers.iter().filter(|_| histories.is_empty()) {
            if matches!(dispatcher.start, Start::History(from) if from != Position::Earliest) {
                warnings.push(format!(
                    "the dispatcher {:?} starts at the latest message, since there is no [[history]]",
                    dispatcher.name
                ));
            }
        }
        warnings
    }

    fn cluster_warnings(&self) -> Vec<String> {
        let Some(cluster) = &self.cluster else { return Vec::new() };
        let exposed =
            "what the nodes send each other is not encrypted; set cert, key and ca in [cluster]";
        let fragile = "a cluster of fewer than three nodes stops when any one does";
        let warnings = [(cluster.is_exposed(), exposed), (cluster.peers.len() < 3, fragile)];
        warnings.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.into()).collect()
    }

    fn access_warnings(&self) -> Vec<String> {
        let urls = |is_affected: fn(&Listener) -> bool| {
            let affected = self.listeners.iter().filter(|listener| {
                is_affected(listener) && !listener.settings.requires_certificate()
            });
            let urls = Vec::from_iter(affected.map(|listener| listener.url.to_string()));
            (!urls.is_empty()).then(|| urls.join(" and "))
        };
        let (auth, mut warnings) = (&self.auth, Vec::new());
        if auth.is_open() {
            warnings.extend(urls(Listener::is_exposed).map(|urls| {
                format!(
                    "anonymous clients can connect from other machines through {urls}; take \
                     allow_anonymous away, or listen on 127.0.0.1, to keep them out"
                )
            }));
            let for_any_site =
                urls(|listener| listener.url.is_websocket() && listener.settings.origins.is_none());
            warnings.extend(for_any_site.map(|urls| {
                format!("any site's web page can connect through {urls}; list your own in origins")
            }));
        } else if auth.allows_anonymous() {
            let local_only =
                urls(|listener| listener.is_exposed() && listener.settings.client_ca.is_none());
            warnings.extend(local_only.map(|urls| {
                format!(
                    "only this machine may connect through {urls}; set a password_file, or open the \
                     broker to everybody with --allow-anonymous or allow_anonymous = true in [auth]"
                )
            }));
        }
        if !auth.has_passwords()
            && !self.listeners.iter().any(|listener| listener.settings.cert_as_user)
        {
            if !auth.allows_anonymous() {
                let cause = "allow_anonymous is false, and there is no password_file";
                warnings.push(format!("no client can connect: {cause}"));
            } else if auth.acl_file.is_some() {
                warnings.push(
                    "the ACL takes user names on trust, since there is no password_file".into(),
                );
            }
            if auth.bind_client_ids {
                warnings.push("bind_client_ids has no effect, since nothing verifies users".into());
            }
        }
        warnings
    }
}

impl Listener {
    /// Whether other machines can reach it, even if only through a load balancer.
    fn is_exposed(&self) -> bool {
        !self.url.address().is_loopback() || self.settings.proxy_protocol
    }
}
