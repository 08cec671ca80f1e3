use std::ops::Deref;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{Extensions, Request};
use axum::response::Response;
use o3o_webhook_core::Refusal;

/// Extracts the event that [`WebhookLayer`](crate::WebhookLayer) let through. Without the layer it answers 500.
///
/// It wraps a [`CoreDelivery`](crate::CoreDelivery), because only the crate that owns a type can make it an extractor.
#[derive(Debug, Clone)]
pub struct Delivery(pub o3o_webhook_core::Delivery);

/// Private, so that only the layer can put one in a request.
#[derive(Clone)]
pub(crate) struct Admitted(pub(crate) o3o_webhook_core::Delivery);

impl Delivery {
    /// The event in a request that the layer let through, for a tower service that has no extractors.
    pub fn of<B>(request: &Request<B>) -> Option<Self> {
        Self::admitted(request.extensions())
    }

    pub(crate) fn admitted(extensions: &Extensions) -> Option<Self> {
        extensions.get().map(|Admitted(delivery)| Self(delivery.clone()))
    }
}

impl<S: Sync> FromRequestParts<S> for Delivery {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Response> {
        let fix =
            "a handler extracts Delivery without the layer: add .route_layer(WebhookLayer::new(receiver)) to its route";
        Self::admitted(&parts.extensions).ok_or_else(|| crate::refuse(Refusal::misconfigured(fix)))
    }
}

/// For calling a handler with a test's event, or an inbox entry's.
impl From<o3o_webhook_core::Delivery> for Delivery {
    fn from(delivery: o3o_webhook_core::Delivery) -> Self {
        Self(delivery)
    }
}

impl Deref for Delivery {
    type Target = o3o_webhook_core::Delivery;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
