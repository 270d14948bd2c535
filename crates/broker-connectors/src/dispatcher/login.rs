//! The secrets in the settings of a database or Kafka. No error here quotes one.

use std::path::Path;

use super::endpoint::HIDDEN;

/// A URL, cut where its secrets may be.
pub(super) struct Url<'a> {
    pub(super) scheme: &'a str,
    /// The user, and perhaps a colon and a password, still percent-encoded.
    pub(super) login: Option<&'a str>,
    /// The hosts and the path.
    pub(super) place: &'a str,
    pub(super) query: Option<&'a str>,
}

impl<'a> Url<'a> {
    /// Refuses a URL in which a part of the password could be taken for something that is shown.
    pub(super) fn new(url: &'a str) -> Result<Self, String> {
        if url.contains(HIDDEN) {
            return Err("`check` has hidden a part of this; write the real value".into());
        }
        let (scheme, rest) = url.trim().split_once("://").ok_or("the URL has no scheme")?;
        let (login, rest) = rest.split_once('@').map_or((None, rest), |(a, b)| (Some(a), b));
        if rest.contains('@') || login.is_some_and(|login| login.contains(['/', '?'])) {
            return Err(
                "the URL is not valid; write @, / and ? in a value as %40, %2F and %3F".into()
            );
        }
        let (place, query) = rest.split_once('?').map_or((rest, None), |(a, b)| (a, Some(b)));
        Ok(Self { scheme, login, place, query })
    }

    /// The URL with [`HIDDEN`] in place of any password.
    pub(super) fn shown(&self) -> String {
        let login = self.login.map(|login| match login.split_once(':') {
            Some((user, _)) => format!("{user}:{HIDDEN}@"),
            None => format!("{login}@"),
        });
        let query = self.query.map(|query| match decode(query) {
            Ok(plain) if !plain.contains("password") => format!("?{query}"),
            _ => format!("?{HIDDEN}"),
        });
        let (login, query) = (login.unwrap_or_default(), query.unwrap_or_default());
        format!("{}://{login}{}{query}", self.scheme, self.place)
    }
}

/// Undoes percent-encoding.
pub(super) fn decode(text: &str) -> Result<String, String> {
    let decoded = percent_encoding::percent_decode_str(text).decode_utf8();
    decoded.map(Into::into).map_err(|_| "a percent-encoded part of the URL is not UTF-8".into())
}

/// Reads a file that holds a password alone.
pub(super) fn read_password(path: &Path) -> Result<String, String> {
    let text = broker_runtime::text::read(path)
        .map_err(|cause| format!("cannot read {}: {cause}", path.display()))?;
    match Vec::from_iter(text.trim_end_matches(['\r', '\n']).lines())[..] {
        [password] => Ok(password.into()),
        _ => Err(format!("{} must hold the password alone, on one line", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_never_shown() {
        for (url, shown) in [
            ("postgres://me@db/a?sslmode=require", Some("postgres://me@db/a?sslmode=require")),
            ("postgres://me:s3cret@db/a", Some("postgres://me:<hidden>@db/a")),
            ("postgres://db/a?pass%77ord=s3cret", Some("postgres://db/a?<hidden>")),
            ("postgres://me:a@s3cret@db/a", None),
            ("postgres://me:s3cret/a@db/a", None),
            ("postgres://db/a?password=a@s3cret", None),
            ("kafka://me:<hidden>@k/t", None),
        ] {
            assert_eq!(Url::new(url).ok().map(|url| url.shown()).as_deref(), shown);
        }
    }
}
