//! The request headers that matter, independent of any version of the `http` crate.

pub(crate) const EVENT: &str = "x-o3o-event";
pub(crate) const DELIVERY: &str = "x-o3o-delivery";
pub(crate) const TIMESTAMP: &str = "x-o3o-timestamp";
pub(crate) const SIGNATURE: &str = "x-o3o-signature";
/// The size of one entry of an `http::HeaderMap`, without its name and value.
const HEADER_OVERHEAD: usize = 100;

/// A borrowed view of a request's headers. Make one from an [`http::HeaderMap`] or any name-value pairs.
#[derive(Clone, Copy, Default)]
pub struct Headers<'a> {
    pub(crate) event: Option<&'a [u8]>,
    pub(crate) delivery: Option<&'a [u8]>,
    pub(crate) timestamp: Option<&'a [u8]>,
    pub(crate) signature: Option<&'a [u8]>,
    content_length: Option<&'a [u8]>,
    /// `X-Forwarded-Host`, `X-Forwarded-Proto`, `X-Forwarded-Prefix` and `Forwarded`.
    pub(crate) forwarding: [Option<&'a [u8]>; 4],
    /// The approximate bytes that all headers occupy in a framework's map.
    pub(crate) size: usize,
}

impl Headers<'_> {
    pub(crate) fn declared_length(&self) -> Option<u64> {
        digits(self.content_length?)
    }
}

/// Names match in any case. Of a repeated header, the first counts.
impl<'a> FromIterator<(&'a str, &'a [u8])> for Headers<'a> {
    #[inline]
    fn from_iter<I: IntoIterator<Item = (&'a str, &'a [u8])>>(pairs: I) -> Self {
        let mut headers = Self::default();
        for (name, value) in pairs {
            headers.size += name.len() + value.len() + HEADER_OVERHEAD;
            // Frameworks hand over lower case, and an exact comparison is the cheaper one.
            let is = |wanted: &str| name == wanted || name.eq_ignore_ascii_case(wanted);
            let slot = match name.as_bytes().get(6).map(u8::to_ascii_lowercase) {
                Some(b'e') if is(EVENT) => &mut headers.event,
                Some(b'd') if is(DELIVERY) => &mut headers.delivery,
                Some(b't') if is(TIMESTAMP) => &mut headers.timestamp,
                Some(b's') if is(SIGNATURE) => &mut headers.signature,
                Some(b't') if is("content-length") => &mut headers.content_length,
                Some(b'a') if is("x-forwarded-host") => &mut headers.forwarding[0],
                Some(b'a') if is("x-forwarded-proto") => &mut headers.forwarding[1],
                Some(b'a') if is("x-forwarded-prefix") => &mut headers.forwarding[2],
                Some(b'd') if is("forwarded") => &mut headers.forwarding[3],
                _ => continue,
            };
            slot.get_or_insert(value);
        }
        headers
    }
}

impl<'a> From<&'a http::HeaderMap> for Headers<'a> {
    #[inline]
    fn from(map: &'a http::HeaderMap) -> Self {
        map.iter().map(|(name, value)| (name.as_str(), value.as_bytes())).collect()
    }
}

impl std::fmt::Debug for Headers<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Headers").finish_non_exhaustive()
    }
}

/// Plain ASCII digits only: `str::parse` would also take a sign.
#[inline]
pub(crate) fn digits(text: &[u8]) -> Option<u64> {
    if text.is_empty() {
        return None;
    }
    text.iter().try_fold(0u64, |number, &byte| {
        let digit = char::from(byte).to_digit(10)?;
        number.checked_mul(10)?.checked_add(digit.into())
    })
}
