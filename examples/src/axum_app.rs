//! The application on axum.

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use o3o_webhook_axum::inbox;

use crate::library::{Library, MAX_UPLOAD};

/// The routes: one line for O3O, and the application's own.
pub fn app(library: Library) -> Router {
    Router::new()
        .route("/o3o/callback", inbox(library.receiver.clone()))
        .route("/documents/{name}", get(content).put(upload).layer(DefaultBodyLimit::max(MAX_UPLOAD)))
        .route("/documents/{name}/edit", post(edit))
        .route("/documents/{name}/conflicts", get(conflicts))
        .route("/files/{name}", get(file))
        .with_state(library)
}

async fn content(State(library): State<Library>, Path(name): Path<String>) -> impl IntoResponse {
    found(library.content(&name).await)
}

async fn upload(State(library): State<Library>, Path(name): Path<String>, body: Bytes) -> impl IntoResponse {
    found(library.upload(&name, body).await.map(Some))
}

async fn edit(State(library): State<Library>, Path(name): Path<String>) -> impl IntoResponse {
    found(library.editor_token(&name).await).map(Json)
}

async fn conflicts(State(library): State<Library>, Path(name): Path<String>) -> impl IntoResponse {
    found(library.conflicts(&name).await.map(Some)).map(Json)
}

async fn file(State(library): State<Library>, Path(name): Path<String>) -> impl IntoResponse {
    found(library.shelf.read(&name).await)
}

fn found<T>(result: anyhow::Result<Option<T>>) -> Result<T, StatusCode> {
    let result = result.inspect_err(|error| tracing::error!(cause = format!("{error:#}"), "a request failed"));
    result.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?.ok_or(StatusCode::NOT_FOUND)
}
