//! The pool of connections to one base URL.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http_body_util::Full;
use hyper_openssl::client::legacy::{HttpsConnector, HttpsLayer};
use hyper_util::client::legacy::{Client, ResponseFuture, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use openssl::x509::X509;
use tower_layer::Layer;

use crate::base::config_error::ConfigError;
use crate::base::tls;

/// hyper's own client, because one that parses URLs would respell a signed query.
#[derive(Clone)]
pub(super) enum Transport {
    Plain(Client<HttpConnector, Full<Bytes>>),
    Secure(Client<HttpsConnector<HttpConnector>, Full<Bytes>>, Arc<HttpsLayer>),
}

impl Transport {
    pub(super) fn new(tls: Option<Arc<HttpsLayer>>, connect_timeout: Duration) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(tls.is_none());
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(connect_timeout));
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new());
        match tls {
            None => Self::Plain(builder.build(tcp)),
            Some(tls) => Self::Secure(builder.build(tls.layer(tcp)), tls),
        }
    }

    pub(super) fn tls(&self) -> Option<Arc<HttpsLayer>> {
        match self {
            Self::Plain(_) => None,
            Self::Secure(_, tls) => Some(tls.clone()),
        }
    }

    pub(super) fn request(&self, request: Request<Full<Bytes>>) -> ResponseFuture {
        match self {
            Self::Plain(client) => client.request(request),
            Self::Secure(client, _) => client.request(request),
        }
    }
}

pub(super) fn trusting(roots: Vec<X509>) -> Result<Arc<HttpsLayer>, ConfigError> {
    let broken = |_| ConfigError::Invalid { setting: "an https URL", rule: "needs OpenSSL, which could not be set up" };
    let mut layer = tls::trusting(roots).and_then(HttpsLayer::with_connector).map_err(broken)?;
    layer.set_callback(|connection, uri| tls::check_address(connection, uri.host().unwrap_or_default()));
    Ok(Arc::new(layer))
}
