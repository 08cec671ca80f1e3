//! The example applications, tested as their authors would test them.
#![allow(clippy::unwrap_used)]

use std::future::pending;

use actix_web::{App, test};
use axum::body::Body;
use axum::http::Request;
use o3o_webhook_core::auth::{EmbedConfig, EmbedTokens};
use o3o_webhook_core::testing::{self, Faults, StandIn};
use o3o_webhook_core::{Downloader, Receiver, SqliteStore};
use o3o_webhook_examples::{actix_app, axum_app, library::Library, shelf::Shelf};
use tempfile::TempDir;
use tower::ServiceExt;

/// With a running worker, and one document.
async fn set_up(own_url: &str, name: &str) -> (StandIn, Library, TempDir) {
    let (o3o, folder) = (StandIn::start().await.unwrap(), tempfile::tempdir().unwrap());
    let store = SqliteStore::open(folder.path().join("o3o.db")).unwrap();
    let shelf = Shelf::open(folder.path().to_owned(), Downloader::new(o3o.url()).unwrap()).unwrap();
    let receiver = Receiver::builder(testing::secrets(), store).clock(o3o.clock());
    let library = Library::new(receiver, shelf, EmbedTokens::new(testing::JWT_SECRET).unwrap(), own_url).unwrap();
    tokio::spawn(library.worker().run(pending::<()>()));
    library.upload(name, "empty").await.unwrap();
    (o3o, library, folder)
}

async fn open(o3o: &StandIn, library: &Library, name: &str) -> EmbedConfig {
    o3o.open_editor(library.editor_token(name).await.unwrap().unwrap().expose()).unwrap()
}

#[tokio::test]
async fn the_axum_app_stores_a_save_inside_its_folder_and_takes_large_uploads() {
    let (o3o, library, folder) = set_up("http://app", "../plan").await;
    let (app, key) = (axum_app::app(library.clone()), open(&o3o, &library, "../plan").await.document.key);

    let response = app.clone().oneshot(o3o.save(&key, "new text").request("/o3o/callback")).await.unwrap();
    testing::all_handled(&library.receiver).await;

    assert_eq!(response.status(), 204);
    assert_eq!(library.content("../plan").await.unwrap().unwrap(), b"new text");
    assert_eq!(folder.path().join("files").read_dir().unwrap().count(), 2);
    let requests = [
        (Request::put("/documents/large").body(Body::from(vec![0; 20 << 20])), 200),
        (Request::post("/documents/missing/edit").body(Body::empty()), 404),
        (Request::get("/files/..%2Fo3o.db").body(Body::empty()), 404),
    ];
    for (request, status) in requests {
        assert_eq!(app.clone().oneshot(request.unwrap()).await.unwrap().status(), status);
    }
}

#[actix_web::test]
async fn the_actix_app_keeps_an_upload_and_the_save_that_conflicts_with_it() {
    let (o3o, library, _folder) = set_up("http://app", "plan").await;
    let app = test::init_service(App::new().configure(|it| actix_app::configure(it, library.clone()))).await;
    let read = async |path: &str| test::call_and_read_body(&app, test::TestRequest::get().uri(path).to_request()).await;

    let edit = test::TestRequest::post().uri("/documents/plan/edit");
    let token: String = test::call_and_read_body_json(&app, edit.to_request()).await;
    let upload = test::TestRequest::put().uri("/documents/plan").set_payload(vec![b'u'; 1 << 20]);
    assert_eq!(test::call_service(&app, upload.to_request()).await.status(), 200);
    let save = o3o.save(&o3o.open_editor(&token).unwrap().document.key, "typed meanwhile");
    let request = o3o_webhook_actix::testing::request(&save, "/o3o/callback");
    assert_eq!(test::call_service(&app, request.to_request()).await.status(), 204);
    testing::all_handled(&library.receiver).await;

    assert!(read("/documents/plan").await == vec![b'u'; 1 << 20]);
    let [conflict]: [String; 1] = serde_json::from_slice(&read("/documents/plan/conflicts").await).unwrap();
    assert_eq!(read(&conflict).await, "typed meanwhile");
}

#[tokio::test]
async fn a_token_names_the_real_file_type_and_a_route_that_exists() {
    let (o3o, library, _folder) = set_up("http://app.example/", "Ngân sách.XLSX").await;
    let EmbedConfig { document, editor, .. } = open(&o3o, &library, "Ngân sách.XLSX").await;
    assert_eq!(document.file_type.as_deref(), Some("xlsx"));
    assert_eq!(editor.callback_url.as_deref(), Some("http://app.example/o3o/callback"));
}

#[tokio::test]
async fn the_whole_loop_survives_unruly_sessions_and_a_restart_of_o3o() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (o3o, library, _folder) = set_up(&format!("http://{}", listener.local_addr().unwrap()), "plan").await;
    tokio::spawn(axum::serve(listener, axum_app::app(library.clone())).into_future());

    let mut keys = Vec::new();
    for seed in 1..=5 {
        let config = open(&o3o, &library, "plan").await;
        let (key, url, last) = (config.document.key, config.editor.callback_url.unwrap(), format!("final {seed}"));
        assert!(!keys.contains(&key) && o3o.reopen(&key).is_none());
        o3o.deliver(&url, &[o3o.save(&key, "outline"), o3o.save(&key, "draft")], Faults::default()).await;
        if seed == 3 {
            o3o.restart();
        }
        o3o.deliver(&url, &o3o.leave(&key, last.clone()), Faults::unruly(seed)).await;
        testing::all_handled(&library.receiver).await;
        assert_eq!(library.content("plan").await.unwrap().unwrap(), o3o.reopen(&key).unwrap());
        keys.push(key);
    }
    library.receiver.enqueue(o3o.save(&keys[0], "a tab that stayed open").delivery()).await.unwrap();
    testing::all_handled(&library.receiver).await;
    assert_eq!(library.content("plan").await.unwrap().unwrap(), b"final 5");
    assert_eq!(library.conflicts("plan").await.unwrap().len(), 1);
}
