//! The stand-in's HTTP side.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::World;
use crate::auth::{DocBuilderTokens, TokenError};
use crate::testing::{API_KEY, JWT_SECRET};

/// A status, O3O's code for it, and `detail.reason`.
type Refused = (StatusCode, &'static str, Option<&'static str>);
const NOT_FOUND: Refused = (StatusCode::NOT_FOUND, "not_found", None);

pub(super) async fn serve(listener: TcpListener, world: Arc<Mutex<World>>) {
    let mut connections = JoinSet::new();
    while let Ok((socket, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        let world = world.clone();
        let service = hyper::service::service_fn(move |request| std::future::ready(respond(&world, &request)));
        let _ = socket.set_nodelay(true);
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    }
}

fn respond(world: &Arc<Mutex<World>>, request: &Request<Incoming>) -> http::Result<Response<Full<Bytes>>> {
    let target = request.uri().path_and_query().map(ToString::to_string).unwrap_or_default();
    let found = look_up(&world.lock(), request, &target);
    match found {
        Ok(content) => Ok(Response::new(Bytes::from_owner(Outgoing { content, target, world: world.clone() }).into())),
        Err((status, code, reason)) => {
            let detail = reason.map(|reason| json!({ "reason": reason }));
            let error =
                json!({ "code": code, "message": "The stand-in refuses.", "detail": detail, "request_id": "req_0" });
            Response::builder().status(status).body(json!({ "error": error }).to_string().into())
        }
    }
}

/// Counts a file as fetched once hyper has written it out, so that a caller may then stop the server.
struct Outgoing {
    content: Bytes,
    target: String,
    world: Arc<Mutex<World>>,
}

impl AsRef<[u8]> for Outgoing {
    fn as_ref(&self) -> &[u8] {
        &self.content
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        if let Some(file) = self.world.lock().files.get_mut(&self.target) {
            file.fetched = true;
        }
    }
}

fn look_up(world: &World, request: &Request<Incoming>, target: &str) -> Result<Bytes, Refused> {
    let is_docbuilder = target.starts_with("/v1/");
    if is_docbuilder {
        authorize(world, request)?;
    }
    if let Some(id) = target.strip_prefix("/v1/jobs/") {
        let job = world.jobs.get(&*percent_encoding::percent_decode_str(id).decode_utf8_lossy());
        return Ok(job.ok_or(NOT_FOUND)?.to_string().into());
    }
    let file = world.files.get(target).ok_or(NOT_FOUND)?;
    if world.now() > file.expires {
        return Err((StatusCode::GONE, if is_docbuilder { "gone" } else { "link_expired" }, None));
    }
    Ok(file.content.clone())
}

fn authorize(world: &World, request: &Request<Incoming>) -> Result<(), Refused> {
    let unauthorized = |reason| (StatusCode::UNAUTHORIZED, "unauthorized", Some(reason));
    let value = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let bearer = value.and_then(|value| value.strip_prefix("Bearer ")).ok_or(unauthorized("missing"))?;
    if world.accepts_any_credentials || bearer == API_KEY {
        return Ok(());
    }
    match DocBuilderTokens::new(JWT_SECRET).expect("the test secret is valid").check(bearer, Timestamp::now()) {
        Ok(_) => Ok(()),
        Err(TokenError::Expired(_)) => Err((StatusCode::UNAUTHORIZED, "token_expired", None)),
        Err(_) => Err(unauthorized("invalid")),
    }
}
