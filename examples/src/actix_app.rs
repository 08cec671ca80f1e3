//! The application on actix-web.

use actix_web::error::{ErrorInternalServerError, ErrorNotFound};
use actix_web::web::{self, Data, Json, Path};
use actix_web::{Responder, Result};
use o3o_webhook_actix::Callback;

use crate::library::{Library, MAX_UPLOAD};

/// The routes: one line for O3O, and the application's own.
pub fn configure(config: &mut web::ServiceConfig, library: Library) {
    config
        .app_data(library.receiver.clone())
        .app_data(Data::new(library))
        .app_data(web::PayloadConfig::new(MAX_UPLOAD))
        .route("/o3o/callback", web::post().to(Callback::enqueue))
        .route("/documents/{name}", web::get().to(content))
        .route("/documents/{name}", web::put().to(upload))
        .route("/documents/{name}/edit", web::post().to(edit))
        .route("/documents/{name}/conflicts", web::get().to(conflicts))
        .route("/files/{name}", web::get().to(file));
}

async fn content(library: Data<Library>, name: Path<String>) -> impl Responder {
    found(library.content(&name).await)
}

async fn upload(library: Data<Library>, name: Path<String>, body: web::Bytes) -> impl Responder {
    found(library.upload(&name, body).await.map(|()| Some("")))
}

async fn edit(library: Data<Library>, name: Path<String>) -> impl Responder {
    found(library.editor_token(&name).await).map(Json)
}

async fn conflicts(library: Data<Library>, name: Path<String>) -> impl Responder {
    found(library.conflicts(&name).await.map(Some)).map(Json)
}

async fn file(library: Data<Library>, name: Path<String>) -> impl Responder {
    found(library.shelf.read(&name).await)
}

fn found<T>(result: anyhow::Result<Option<T>>) -> Result<T> {
    let result = result.inspect_err(|error| tracing::error!(cause = format!("{error:#}"), "a request failed"));
    result.map_err(|_| ErrorInternalServerError("see the log"))?.ok_or_else(|| ErrorNotFound("not found"))
}
