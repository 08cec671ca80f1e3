//! The same routes on both frameworks.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use actix_web::{HttpRequest, HttpResponse, web};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::routing::{get, post};
use futures_util::TryFutureExt;
use o3o_webhook_actix::Callback;
use o3o_webhook_axum::WebhookLayer;
use o3o_webhook_core::{Receiver, Timestamp};

use crate::forward::Forwarder;
use crate::options::Mode;

const CALLBACK: &str = "/o3o/callback";
const SIGNATURE: &str = "x-o3o-signature";

pub fn axum(mode: Mode, receiver: Receiver, forwarder: Forwarder) -> axum::Router {
    let handler = async move |delivery: o3o_webhook_axum::Delivery| {
        forwarder.forward(delivery.0).await.map(|()| StatusCode::NO_CONTENT).map_err(o3o_webhook_axum::HandlerError)
    };
    let callback = match mode {
        Mode::Inline => post(handler).route_layer(WebhookLayer::new(receiver.clone())),
        Mode::Inbox => o3o_webhook_axum::inbox(receiver.clone()),
    };
    let ready = async move || receiver.ready().await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE);
    let stray = |status| {
        async move |request: Request| {
            note_stray(request.headers().contains_key(SIGNATURE), request.method().as_str(), request.uri().path());
            status
        }
    };
    axum::Router::new()
        .route(CALLBACK, callback)
        .route("/healthz", get(async || ()))
        .route("/readyz", get(ready))
        .method_not_allowed_fallback(stray(StatusCode::METHOD_NOT_ALLOWED))
        .fallback(stray(StatusCode::NOT_FOUND))
}

pub fn actix(config: &mut web::ServiceConfig, mode: Mode, receiver: &Receiver, forwarder: &Forwarder) {
    let forwarder = forwarder.clone();
    let handler = move |delivery| forwarder.forward(delivery).map_err(o3o_webhook_actix::HandlerError::new);
    let callback = match mode {
        Mode::Inline => web::post().to(move |callback: Callback| callback.handle(handler.clone())),
        Mode::Inbox => web::post().to(Callback::enqueue),
    };
    let ready = async |receiver: web::ThinData<Receiver>| match receiver.ready().await {
        Ok(()) => HttpResponse::Ok().finish(),
        Err(_) => HttpResponse::ServiceUnavailable().finish(),
    };
    let stray = async |request: HttpRequest| {
        note_stray(request.headers().contains_key(SIGNATURE), request.method().as_str(), request.path());
        HttpResponse::NotFound().finish()
    };
    config
        .app_data(receiver.clone())
        .app_data(web::ThinData(receiver.clone()))
        .route(CALLBACK, callback)
        .route("/healthz", web::get().to(HttpResponse::Ok))
        .route("/readyz", web::get().to(ready))
        .default_service(web::to(stray));
}

/// Anybody can send the header, so it is worth one line a second.
fn note_stray(is_signed: bool, method: &str, path: &str) {
    static LOGGED_AT: AtomicI64 = AtomicI64::new(0);
    let now = Timestamp::now().as_second();
    if is_signed && LOGGED_AT.swap(now, Relaxed) != now {
        let request = format!("{method:.20} {path:.200}");
        tracing::warn!(request, "a signed request missed POST {CALLBACK}: check the callback URL and any proxy");
    }
}
