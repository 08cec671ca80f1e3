//! The HTTP client for calls to O3O. It follows no redirect, uses no proxy and decompresses nothing.

#[cfg(feature = "download")]
mod atomic_file;
mod base_url;
#[cfg(feature = "download")]
pub(crate) mod download;
mod error;
#[cfg(feature = "download")]
mod folder;
mod pause;
#[cfg(feature = "download")]
mod temporary;
mod transport;

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, Uri, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout};

pub(crate) use base_url::BaseUrl;
pub use error::FetchError;
use pause::Service;
use transport::Transport;

use crate::base::config_error::ConfigError;
use crate::base::tls;
use crate::tokens::Credentials;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// The longest that one call waits out a rate limit. Beyond it, the handler fails and frees its place.
const PATIENCE: Duration = Duration::from_secs(5);
/// Enough for any error body of O3O's.
const MAX_ERROR_BODY: usize = 16 << 10;

#[derive(Clone)]
pub(crate) struct Client {
    transport: Transport,
    connect_timeout: Duration,
    pub(crate) stall_timeout: Duration,
}

impl Client {
    /// TLS is set up only if `secure`, as loading the roots is slow.
    pub(crate) fn new(secure: bool) -> Result<Self, ConfigError> {
        let tls = secure.then(|| transport::trusting(tls::system_roots())).transpose()?;
        let transport = Transport::new(tls, CONNECT_TIMEOUT);
        Ok(Self { transport, connect_timeout: CONNECT_TIMEOUT, stall_timeout: STALL_TIMEOUT })
    }

    pub(crate) fn trust_only(&mut self, pem: &[u8]) -> Result<(), ConfigError> {
        let invalid = |rule| ConfigError::Invalid { setting: "root_certificates", rule };
        self.transport.tls().ok_or(invalid("needs an https base URL"))?;
        let roots = tls::certificates(pem).ok_or(invalid("must be the text of one or more PEM certificates"))?;
        self.transport = Transport::new(Some(transport::trusting(roots)?), self.connect_timeout);
        Ok(())
    }

    #[cfg(feature = "download")]
    pub(crate) fn set_connect_timeout(&mut self, limit: Duration) {
        self.connect_timeout = limit;
        self.transport = Transport::new(self.transport.tls(), limit);
    }

    pub(crate) async fn send(&self, request: Request<Full<Bytes>>) -> Result<Response<Incoming>, FetchError> {
        let answer = timeout(self.stall_timeout, self.transport.request(request)).await;
        answer.map_err(|_| FetchError::Stalled(self.stall_timeout))?.map_err(|error| FetchError::Network(error.into()))
    }

    /// The body of a 200. Any other answer is an error, except a 429 that asks for a short wait.
    pub(crate) async fn get(&self, uri: Uri, credentials: Option<&Credentials>) -> Result<Incoming, FetchError> {
        let (service, give_up) = (Service::new(&uri, credentials.is_some()), Instant::now() + PATIENCE);
        let is_short = |wait| Instant::now() + wait <= give_up;
        loop {
            while let Some(wait) = service.pause_left() {
                if !is_short(wait) {
                    return Err(FetchError::RateLimited(wait));
                }
                sleep(wait).await;
            }
            let (parts, body) = self.send(request(uri.clone(), credentials)).await?.into_parts();
            let wait = match parts.status {
                StatusCode::OK => return Ok(body),
                StatusCode::TOO_MANY_REQUESTS => pause::retry_after(&parts.headers).inspect(|&it| service.pause(it)),
                _ => None,
            };
            if !wait.is_some_and(is_short) {
                let body = self.read(body, MAX_ERROR_BODY).await.unwrap_or_default();
                return Err(FetchError::from_answer(parts.status, &body));
            }
        }
    }

    pub(crate) async fn next_chunk(&self, body: &mut Incoming) -> Result<Option<Bytes>, FetchError> {
        let frame =
            timeout(self.stall_timeout, body.frame()).await.map_err(|_| FetchError::Stalled(self.stall_timeout))?;
        let frame = frame.transpose().map_err(|error| FetchError::Network(error.into()))?;
        Ok(frame.and_then(|frame| frame.into_data().ok()))
    }

    pub(crate) async fn read(&self, mut body: Incoming, limit: usize) -> Result<Vec<u8>, FetchError> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.next_chunk(&mut body).await? {
            if bytes.len() + chunk.len() > limit {
                return Err(FetchError::Unreadable(format!("it is longer than {limit} bytes")));
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").field("stall_timeout", &self.stall_timeout).finish_non_exhaustive()
    }
}

fn request(uri: Uri, credentials: Option<&Credentials>) -> Request<Full<Bytes>> {
    let mut request = Request::default();
    *request.uri_mut() = uri;
    let headers = request.headers_mut();
    headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    headers.insert(header::USER_AGENT, HeaderValue::from_static("o3o-webhook"));
    headers.extend(credentials.map(|it| (header::AUTHORIZATION, it.authorization(Timestamp::now()))));
    request
}
