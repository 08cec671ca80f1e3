//! Receives O3O Office callbacks in axum, or in any tower service over `http::Request`.
//!
//! Inline, the route answers when your handler has finished:
//!
//! ```
//! use axum::{Router, routing::post};
//! use o3o_webhook_axum::{Delivery, HandlerError, Receiver, WebhookLayer};
//!
//! fn app(receiver: Receiver) -> Router {
//!     Router::new().route("/o3o/callback", post(on_event).route_layer(WebhookLayer::new(receiver)))
//! }
//!
//! async fn on_event(delivery: Delivery) -> Result<(), HandlerError> {
//!     println!("{:?}", delivery.event());
//!     Ok(())
//! }
//! ```
//!
//! With [`inbox`], the route answers as soon as the event is recorded, and a [`Worker`] runs the
//! same handler in the background.
//!
//! Everything else here comes from `o3o-webhook-core`, whose features this crate forwards.

mod delivery;
mod handler_error;
mod inbox;
mod layer;
mod worker;

pub use o3o_webhook_core::*;

pub use delivery::Delivery;
pub use handler_error::HandlerError;
pub use inbox::inbox;
pub use layer::{Webhook, WebhookLayer};
pub use o3o_webhook_core::{Delivery as CoreDelivery, HandlerError as CoreHandlerError};
pub use worker::Worker;

fn refuse(refusal: Refusal) -> axum::response::Response {
    refusal.code().response().map(Into::into)
}

fn address(parts: &axum::http::request::Parts) -> Address<'_> {
    // A nested router has cut its prefix from the request's own URI.
    let uri = parts.extensions.get().map_or(&parts.uri, |axum::extract::OriginalUri(uri)| uri);
    let host = uri.host().or_else(|| parts.headers.get(axum::http::header::HOST)?.to_str().ok());
    Address::new(host.unwrap_or_default(), uri.path_and_query().map_or("", |it| it.as_str()))
}
