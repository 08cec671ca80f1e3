use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::BoxError;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::OriginalUri;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Request, Response, StatusCode, Uri, uri};
use axum::response::IntoResponse;
use o3o_webhook_core::{Delivery, Outcome, Receiver, Refusal};
use tower::{Layer, Service, ServiceExt};

use crate::HandlerError;
use crate::delivery::Admitted;

/// Lets only authentic, new events through to a service, one at a time for each document.
///
/// A 2xx from the service marks the event handled. Anything else keeps it, and the layer retries it through
/// the same service, with the same request head. Add it with `route_layer`, because `layer` also wraps the
/// router's 404 and 405 answers.
#[derive(Debug, Clone)]
pub struct WebhookLayer(Receiver);

impl WebhookLayer {
    /// A layer over this receiver.
    pub fn new(receiver: Receiver) -> Self {
        Self(receiver)
    }
}

impl<S> Layer<S> for WebhookLayer {
    type Service = Webhook<S>;

    fn layer(&self, inner: S) -> Webhook<S> {
        Webhook { receiver: self.0.clone(), inner }
    }
}

/// The service that [`WebhookLayer`] makes. An error of the inner service becomes a 500.
#[derive(Debug, Clone)]
pub struct Webhook<S> {
    receiver: Receiver,
    inner: S,
}

impl<S, In, Out> Service<Request<In>> for Webhook<S>
where
    S: Service<Request<Body>, Response = Response<Out>, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    In: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    Out: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, Infallible>> + Send>>;

    /// The inner service is made ready later, or a request would hold its permit while it waits its turn.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (Self { receiver, inner }, (parts, body)) = (self.clone(), request.into_parts());
        let body = Body::new(body).into_data_stream();
        Box::pin(async move {
            let outcome = async {
                if crate::Delivery::admitted(&parts.extensions).is_some() {
                    return Err(Refusal::misconfigured("WebhookLayer wraps this route twice: remove one"));
                }
                let delivery = receiver.receive_at(crate::address(&parts), &parts.headers, body).await?;
                let parts = copy_head(parts);
                receiver.handle(delivery, move |delivery| call_inner(inner.clone(), parts.clone(), delivery)).await
            };
            Ok(match outcome.await {
                Ok(Outcome::Handled(response) | Outcome::Failed(Failed { response, .. })) => response,
                Ok(Outcome::Duplicate | Outcome::Stale) => StatusCode::NO_CONTENT.into_response(),
                Err(refusal) => crate::refuse(refusal),
            })
        })
    }
}

/// The server's header values and URI are slices of its read buffer, which can be hundreds of kilobytes. The head may
/// be retained for a retry, so this moves them to an allocation of their own.
fn copy_head(mut parts: Parts) -> Parts {
    let mut buffer = Vec::with_capacity(parts.headers.values().map(HeaderValue::len).sum());
    parts.headers.values().for_each(|value| buffer.extend_from_slice(value.as_bytes()));
    let mut buffer = Bytes::from(buffer);
    for value in parts.headers.values_mut() {
        if let Ok(mut copy) = HeaderValue::from_maybe_shared(buffer.split_to(value.len())) {
            copy.set_sensitive(value.is_sensitive());
            *value = copy;
        }
    }
    let original_uri = parts.extensions.get_mut().map(|OriginalUri(uri)| uri);
    for uri in [Some(&mut parts.uri), original_uri].into_iter().flatten() {
        let mut copy = uri::Parts::default();
        copy.scheme = uri.scheme().cloned();
        copy.authority = uri.authority().and_then(|authority| authority.as_str().parse().ok());
        copy.path_and_query = uri.path_and_query().and_then(|path| path.as_str().parse().ok());
        if let Ok(copy) = Uri::from_parts(copy) {
            *uri = copy;
        }
    }
    parts
}

struct Failed {
    response: Response<Body>,
    error: HandlerError,
}

impl AsRef<o3o_webhook_core::HandlerError> for Failed {
    fn as_ref(&self) -> &o3o_webhook_core::HandlerError {
        &self.error.0
    }
}

async fn call_inner<S, Out>(inner: S, mut parts: Parts, delivery: Delivery) -> Result<Response<Body>, Failed>
where
    S: Service<Request<Body>, Response = Response<Out>, Error: Into<BoxError>>,
    Out: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    delivery.describe(&mut parts.headers);
    let body = Body::from(delivery.body().clone());
    parts.extensions.insert(Admitted(delivery));
    let mut response =
        inner.oneshot(Request::from_parts(parts, body)).await.map_err(HandlerError::from).into_response();
    match (response.extensions_mut().remove::<HandlerError>(), response.status()) {
        (None, status) if status.is_success() => Ok(response),
        (None, status) => Err(Failed { response, error: format!("the handler answered {status}").into() }),
        // Something further in has dressed the error up as a success, and O3O would not retry.
        (Some(error), status) if status.is_success() => Err(Failed { response: error.clone().into_response(), error }),
        (Some(error), _) => Err(Failed { response, error }),
    }
}
