//! Where O3O is, and which links belong to it.

use http::Uri;

use super::FetchError;
use crate::base::config_error::ConfigError;

/// An origin and a path prefix, both in the form in which they are compared.
#[derive(Debug, Clone)]
pub(crate) struct BaseUrl {
    origin: String,
    prefix: String,
}

impl BaseUrl {
    pub(crate) fn parse(text: &str, setting: &'static str) -> Result<Self, ConfigError> {
        let uri = text.trim().parse::<Uri>().ok().filter(|uri| uri.query().is_none());
        let base = uri
            .and_then(|uri| Some(Self { origin: origin(&uri)?, prefix: uri.path().trim_end_matches('/').to_owned() }));
        base.ok_or(ConfigError::Invalid {
            setting,
            rule: "must be http(s)://host[:port][/path], with no user and no query",
        })
    }

    pub(crate) fn is_secure(&self) -> bool {
        self.origin.starts_with("https:")
    }

    /// `rest` starts with a slash, and is kept byte for byte.
    pub(crate) fn join(&self, rest: &str) -> Result<Uri, FetchError> {
        format!("{}{}{rest}", self.origin, self.prefix).parse().map_err(|error| FetchError::Network(Box::new(error)))
    }

    /// The path and query of `link` below this base, if that is where it leads.
    #[cfg(feature = "download")]
    pub(crate) fn strip<'a>(&self, link: &'a Uri) -> Option<&'a str> {
        // The server would resolve these, and so leave the base with our credentials.
        let path = percent_encoding::percent_decode_str(link.path()).decode_utf8_lossy();
        let climbs = path.split(['/', '\\', ';']).any(|segment| segment == "..");
        let rest = link.path_and_query()?.as_str().strip_prefix(&self.prefix)?;
        (origin(link)? == self.origin && rest.starts_with('/') && !climbs).then_some(rest)
    }
}

/// In lower case, and without a default port.
fn origin(uri: &Uri) -> Option<String> {
    let (scheme, authority) = (uri.scheme_str()?, uri.authority()?.as_str().to_ascii_lowercase());
    let default_port = match scheme {
        "http" => ":80",
        "https" => ":443",
        _ => return None,
    };
    // `Uri` takes a port that is no number as no port at all.
    let is_plain = !authority.contains('@') && (uri.port().is_some() || authority.len() == uri.host()?.len());
    is_plain.then(|| format!("{scheme}://{}", authority.strip_suffix(default_port).unwrap_or(&authority)))
}
