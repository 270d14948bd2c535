//! Reads a consumer's reply as ACK, NACK or a failure to retry.
//!
//! Only a status that blames the message counts as NACK. Any other error would hit every message
//! and turn the whole backlog into dead letters. A cause never quotes an error page, since those
//! often repeat the URL's path, which may be a secret.

use std::time::{Duration, SystemTime};

use broker_core::dispatch::Answer;
use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::Value;

use super::AckBy;

const MAX_REASON_CHARS: usize = 200;
/// Caps `Retry-After`, so that a mistaken one does not stop a dispatcher for good.
const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 3600);

/// The answer given by the status and headers, or none if the body decides.
pub(super) fn of_head(ack: AckBy, status: StatusCode, headers: &HeaderMap) -> Option<Answer> {
    if status.is_success() {
        return (ack == AckBy::Status).then_some(Answer::Ack);
    }
    let mut cause = format!("the consumer answered {status}");
    if status.is_redirection() {
        cause += ", and redirects are not followed";
    }
    Some(match (status.as_u16(), retry_after(headers, SystemTime::now())) {
        // With Retry-After, 413 says that the limit is temporary (RFC 9110, 15.5.14).
        (400 | 422, _) | (413, None) => Answer::Nack(cause),
        (409, None) if ack == AckBy::Status => Answer::Nack(cause),
        (_, Some(pause)) => Answer::Paused(cause + ", and asked for a pause", pause),
        (_, None) => Answer::Failed(cause),
    })
}

pub(super) fn of_body(body: &[u8]) -> Answer {
    #[derive(Deserialize)]
    struct Reply {
        acknowledgement: String,
        #[serde(default)]
        reason: Value,
    }

    match serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)) {
        Ok(Reply { acknowledgement, .. }) if acknowledgement == "ACK" => Answer::Ack,
        Ok(Reply { acknowledgement, reason }) if acknowledgement == "NACK" => {
            let mut cause = String::from("the consumer answered NACK");
            if let Some(reason) = reason.as_str() {
                cause.extend(": ".chars().chain(reason.chars().take(MAX_REASON_CHARS)));
            }
            Answer::Nack(cause)
        }
        _ => Answer::Failed(
            "the reply has no acknowledgement of ACK or NACK; a plain webhook needs ack = \"status\""
                .into(),
        ),
    }
}

/// Parses `Retry-After`. A date is relative to the reply's `Date`, since our clock may be wrong.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let pause = match text(RETRY_AFTER)?.parse::<f64>() {
        Ok(seconds) if seconds >= 0.0 => {
            Duration::try_from_secs_f64(seconds).unwrap_or(LONGEST_PAUSE)
        }
        _ => date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or(now)).unwrap_or_default(),
    };
    Some(pause.min(LONGEST_PAUSE))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(retry_after: &str, date: Option<&str>) -> HeaderMap {
        let pairs = [(RETRY_AFTER, Some(retry_after)), (DATE, date)].into_iter();
        pairs.filter_map(|(name, value)| Some((name, value?.parse().unwrap()))).collect()
    }

    #[test]
    fn only_a_status_that_blames_the_message_is_a_nack() {
        for (ack, expected) in
            [(AckBy::Body, &[400, 413, 422][..]), (AckBy::Status, &[400, 409, 413, 422])]
        {
            let mut nacks = Vec::new();
            for code in (100..200).chain(300..1000) {
                match of_head(ack, StatusCode::from_u16(code).unwrap(), &HeaderMap::new()) {
                    Some(Answer::Nack(_)) => nacks.push(code),
                    other => assert!(matches!(other, Some(Answer::Failed(_))), "{code}"),
                }
            }
            assert_eq!(nacks, expected);
        }
    }

    #[test]
    fn retry_after_pauses_unless_the_message_is_taken_or_wrong_in_itself() {
        for code in 200..600 {
            let status = StatusCode::from_u16(code).unwrap();
            let answer = of_head(AckBy::Status, status, &headers("7", None));
            let is_pause = matches!(answer, Some(Answer::Paused(_, pause)) if pause.as_secs() == 7);
            assert_eq!(is_pause, !matches!(code, 200..300 | 400 | 422), "{code}");
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_on_the_consumers_clock() {
        const NOON: &str = "Sun, 01 Mar 2026 12:00:00 GMT";
        let now = httpdate::parse_http_date(NOON).unwrap() - Duration::from_secs(30);
        for (value, date, seconds) in [
            ("120", None, Some(120)),
            ("0", None, Some(0)),
            ("2.5", None, Some(2)),
            ("99999999999999999999999", None, Some(86_400)),
            (NOON, None, Some(30)),
            (NOON, Some("Sun, 01 Mar 2026 11:55:00 GMT"), Some(300)),
            (NOON, Some("Sun, 01 Mar 2026 12:00:01 GMT"), Some(0)),
            ("Sunday, 01-Mar-26 12:00:00 GMT", Some("today"), Some(30)),
            ("Sun Mar  1 12:00:00 2026", None, Some(30)),
            ("-1", None, None),
            ("NaN", None, None),
            ("soon", None, None),
        ] {
            let pause = retry_after(&headers(value, date), now);
            assert_eq!(pause.map(|pause| pause.as_secs()), seconds, "{value}");
        }
    }
}
