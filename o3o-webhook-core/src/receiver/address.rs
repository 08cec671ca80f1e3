//! Where a request was sent.

use crate::event::Checksum;
use crate::event::delivery::RequestHead;
use crate::verify::headers::Headers;

/// The host, path and query of a request. None of it is signed.
#[derive(Clone, Copy, Default)]
pub struct Address<'a> {
    host: &'a str,
    path_and_query: &'a str,
}

impl<'a> Address<'a> {
    /// `host` is as in the `Host` header. The path is the whole one, before any router has cut a prefix.
    pub fn new(host: &'a str, path_and_query: &'a str) -> Self {
        let is_port = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
        let host = host.rsplit_once(':').filter(|(_, port)| is_port(port)).map_or(host, |(name, _)| name);
        Self { host, path_and_query }
    }

    /// The host name in lower case, with no port.
    pub fn host(&self) -> String {
        self.host.to_ascii_lowercase()
    }

    /// The path, as it was sent.
    pub fn path(&self) -> &'a str {
        self.path_and_query.split('?').next().unwrap_or_default()
    }

    /// A segment of the path, counting from 0, as it was sent.
    pub fn segment(&self, index: usize) -> Option<&'a str> {
        self.path().split('/').skip(1).nth(index)
    }

    /// The value of the first query parameter with this name, as it was sent.
    pub fn query(&self, name: &str) -> Option<&'a str> {
        self.path_and_query.split_once('?')?.1.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    /// The route covers what the address was before a proxy, as an application may tell its customers apart by that.
    pub(super) fn summarize_head(&self, headers: &Headers<'_>, tenant: &str) -> RequestHead {
        let to_route = |parts: &[&[u8]]| i64::from_le_bytes(Checksum::of_parts(parts).short());
        let format_2_route = to_route(&[&self.host(), self.path_and_query, tenant].map(str::as_bytes));
        let [host, scheme, prefix, forwarded] = headers.forwarding.map(Option::unwrap_or_default);
        let [host, scheme, forwarded] = [host, scheme, forwarded].map(<[u8]>::to_ascii_lowercase);
        // Of `Forwarded`, the parameters `for` and `by` are addresses of the client and of proxies.
        let parameters = forwarded.split(|byte| b",;".contains(byte)).map(<[u8]>::trim_ascii);
        let parameters: Vec<_> =
            parameters.filter(|it| it.starts_with(b"host=") || it.starts_with(b"proto=")).collect();
        let route = to_route(&[&format_2_route.to_le_bytes(), &host, &scheme, prefix, &parameters.join(&b';')]);
        RequestHead { route, format_2_route, size: headers.size + self.path_and_query.len() }
    }
}

/// Without the query, which may carry a token.
impl std::fmt::Debug for Address<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Address").field("host", &self.host).field("path", &self.path()).finish_non_exhaustive()
    }
}
