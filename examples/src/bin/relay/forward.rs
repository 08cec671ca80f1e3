//! The relay's handler: one POST to the application, and what its answer means.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use axum::body::Bytes;
use axum::http::{Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_openssl::client::legacy::HttpsConnector;
use hyper_util::client::legacy::{Client, Error, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use o3o_webhook_core::{Delivery, HandlerError, Inbox, Timestamp};

use crate::signature::Signer;
use crate::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The status has decided by then. The body is read for its text, and to use the connection again.
const BODY_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_BODY: usize = 16 << 10;
/// How many characters of an error's body are kept.
const EXCERPT: usize = 500;

/// The application.
pub struct Target {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    url: Uri,
    signer: Option<Signer>,
}

/// With no target, it discards.
#[derive(Clone)]
pub struct Forwarder(Option<Arc<(Target, Inbox)>>);

impl Forwarder {
    pub fn new(target: Option<Target>, inbox: Inbox) -> Self {
        Self(target.map(|target| Arc::new((target, inbox))))
    }

    pub async fn forward(self, delivery: Delivery) -> Result<(), HandlerError> {
        let Some((target, inbox)) = self.0.as_deref() else { return Ok(()) };
        // Boxed, so that discarding does not move a large future about.
        Box::pin(async { target.send(&delivery, &inbox.event_id(&delivery).await?).await }).await
    }
}

impl Target {
    /// Errors leave the URL out, as it may hold a token.
    pub fn new(url: &str) -> anyhow::Result<Self> {
        let is_http = |url: &Uri| matches!(url.scheme_str(), Some("http" | "https"));
        let url = url.parse().ok().filter(is_http).context("--forward needs an http:// or https:// URL")?;
        ensure!(
            url.authority().is_some_and(|authority| !authority.as_str().contains('@')),
            "--forward cannot hold a user or password: set O3O_RELAY_FORWARD_SECRET instead"
        );
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let mut connector = HttpsConnector::with_connector(tcp, tls::trusting(tls::system_roots())?)?;
        connector.set_callback(|connection, url| tls::check_address(connection, url.host().unwrap_or_default()));
        let client = Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector);
        Ok(Self { client, url, signer: Signer::from_env()? })
    }

    async fn send(&self, delivery: &Delivery, id: &str) -> Result<(), HandlerError> {
        let unanswered = |error: Error| if error.is_connect() { error.into() } else { HandlerError::in_doubt(error) };
        let (answer, body) = self.client.request(self.request(delivery, id)?).await.map_err(unanswered)?.into_parts();
        let body = read_start(body).await;
        let cause = || match excerpt(&body, delivery).as_str() {
            "" => format!("the application answered {}", answer.status),
            text => format!("the application answered {}: {text}", answer.status),
        };
        match answer.status {
            status if status.is_success() => Ok(()),
            StatusCode::GONE => Err(HandlerError::permanent(cause())),
            // A proxy says so when the application has died or not answered.
            StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT => Err(HandlerError::in_doubt(cause())),
            _ => Err(cause().into()),
        }
    }

    fn request(&self, delivery: &Delivery, id: &str) -> axum::http::Result<Request<Full<Bytes>>> {
        let now = Timestamp::now().as_second();
        let mut request = Request::post(&self.url)
            .header("content-type", "application/json; charset=utf-8")
            .header("x-o3o-event", delivery.event().name())
            .header("x-o3o-delivery", delivery.id())
            .header("x-o3o-revision", delivery.revision())
            .header("webhook-id", id)
            .header("webhook-timestamp", now);
        if let Some(signer) = &self.signer {
            request = request.header("webhook-signature", signer.sign(id, now, delivery.body()));
        }
        if delivery.is_recovered() {
            request = request.header("x-o3o-recovered", "true");
        }
        if let Ok(completion) = delivery.completion() {
            request = request.header("x-o3o-completion", completion.expose());
        }
        request.body(delivery.body().clone().into())
    }
}

async fn read_start(mut body: Incoming) -> Vec<u8> {
    let mut bytes = Vec::new();
    let read = async {
        while bytes.len() < MAX_BODY
            && let Some(Ok(frame)) = body.frame().await
        {
            bytes.extend(frame.into_data().unwrap_or_default());
        }
    };
    let _ = tokio::time::timeout(BODY_TIMEOUT, read).await;
    bytes
}

/// Error pages often quote the request, with its link escaped in a way that `HandlerError` does not know.
fn excerpt(body: &[u8], delivery: &Delivery) -> String {
    let link = delivery.event().document().and_then(|document| document.file()).map(|file| file.url.expose());
    let query = link.and_then(|link| link.split_once('?')).map_or("", |(_, query)| query);
    let values = query.split('&').filter_map(|pair| Some(pair.split_once('=')?.1));
    let completion = delivery.completion().ok();
    let secrets = values.chain(completion.iter().map(|it| it.expose())).filter(|secret| secret.len() >= 6);
    let text = secrets.fold(String::from_utf8_lossy(body).into_owned(), |text, secret| text.replace(secret, "…"));
    text.trim().chars().take(EXCERPT).collect()
}
