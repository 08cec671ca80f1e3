use axum::extract::Request;
use axum::http::StatusCode;
use axum::routing::{MethodRouter, post};
use o3o_webhook_core::{Receiver, Refusal};

/// A `POST` route that verifies a callback, records it durably and answers 204.
///
/// Run a [`Worker`](crate::Worker) on the same store to handle what it records.
///
/// ```
/// # use o3o_webhook_axum::{Receiver, inbox};
/// # fn app(receiver: Receiver) -> axum::Router {
/// axum::Router::new().route("/o3o/callback", inbox(receiver))
/// # }
/// ```
pub fn inbox<S: Clone + Send + Sync + 'static>(receiver: Receiver) -> MethodRouter<S> {
    post(async move |request: Request| {
        // The layer would mark the event as handled, and the worker would then drop it as a duplicate.
        if crate::Delivery::of(&request).is_some() {
            return Err(crate::refuse(Refusal::misconfigured("WebhookLayer wraps the inbox route: remove the layer")));
        }
        let (parts, body) = request.into_parts();
        let delivery = receiver
            .receive_at(crate::address(&parts), &parts.headers, body.into_data_stream())
            .await
            .map_err(crate::refuse)?;
        receiver.enqueue(delivery).await.map(|()| StatusCode::NO_CONTENT).map_err(crate::refuse)
    })
}
