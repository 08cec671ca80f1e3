//! The same application on axum, actix-web and bare hyper. The event's title tells its handler how to behave.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use hyper_util::rt::{TokioExecutor, TokioIo};
use o3o_webhook_actix::Callback;
use o3o_webhook_axum::WebhookLayer;
use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{Address, Delivery, HandlerError, MemoryStore, Receiver, Secrets, Sender, Tenants};
use tokio::sync::Semaphore;
use tower::Layer;

#[derive(Clone, Copy, PartialEq)]
pub enum Framework {
    Axum,
    Actix,
    Hyper,
}

pub struct Script {
    calls: Mutex<Vec<String>>,
    /// A handler for the title `wait` adds a permit to the first, and takes one from the second.
    pub started: Semaphore,
    pub proceed: Semaphore,
}

impl Script {
    async fn run(&self, delivery: &Delivery) -> Result<u16, HandlerError> {
        let (event, document) = (delivery.event(), delivery.event().document());
        let label = format!("{}{}", event.name().trim_start_matches("document."), document.map_or(0, |it| it.version));
        let label = format!("{}{label}", delivery.tenant().map(|name| format!("{name}:")).unwrap_or_default());
        let is_first = !self.calls().contains(&label);
        self.calls.lock().unwrap().push(label);
        match document.map_or("", |document| &document.title) {
            "fail once" if is_first => return Err("password hunter2 was refused".into()),
            "hopeless" => return Err(HandlerError::permanent("no such document")),
            "panic" => panic!("on purpose"),
            "wait" => {
                self.started.add_permits(1);
                self.proceed.acquire().await.unwrap().forget();
            }
            title => return Ok(title.parse().unwrap_or(204)),
        }
        Ok(204)
    }

    pub fn calls(&self) -> String {
        self.calls.lock().unwrap().join(" ")
    }
}

pub struct App {
    pub address: SocketAddr,
    pub receiver: Receiver,
    pub script: Arc<Script>,
}

impl App {
    pub async fn start(framework: Framework) -> Self {
        // A request that names no tenant has the test secrets, and each tenant its own name as a secret.
        let name = |address: Address<'_>| Some(address.query("tenant").unwrap_or_default().to_owned());
        let tenants = Tenants::new(name, async |name| match name.as_str() {
            "" => Ok(Some(testing::secrets())),
            "down" => Err("password hunter2 was refused"),
            name => Ok(name.starts_with("t").then(|| Secrets::new(Sender::Gate, name).unwrap())),
        });
        let builder = Receiver::for_tenants(tenants, MemoryStore::with_capacity(1 << 20));
        let receiver = builder.body_timeout(Duration::from_secs(2)).build().unwrap();
        let script =
            Arc::new(Script { calls: Mutex::default(), started: Semaphore::new(0), proceed: Semaphore::new(0) });
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let app = Self { address: listener.local_addr().unwrap(), receiver: receiver.clone(), script: script.clone() };
        match framework {
            Framework::Actix => serve_actix(listener, receiver, script),
            _ => serve_tower(listener, receiver, script, framework),
        }
        app
    }

    pub async fn answer(&self, callback: &TestCallback) -> (StatusCode, String) {
        callback.post(&format!("http://{}/o3o/callback", self.address)).await.unwrap()
    }

    pub async fn post(&self, callback: &TestCallback) -> u16 {
        self.answer(callback).await.0.as_u16()
    }
}

fn serve_tower(listener: tokio::net::TcpListener, receiver: Receiver, script: Arc<Script>, framework: Framework) {
    let handler = async move |delivery: o3o_webhook_axum::Delivery| {
        script
            .run(&delivery)
            .await
            .map(|status| StatusCode::from_u16(status).unwrap())
            .map_err(o3o_webhook_axum::HandlerError)
    };
    if framework == Framework::Axum {
        let route = axum::routing::post(handler).route_layer(WebhookLayer::new(receiver));
        tokio::spawn(axum::serve(listener, axum::Router::new().route("/o3o/callback", route)).into_future());
        return;
    }
    // No router and no extractor: a plain service, with its own body and error types.
    let plain = tower::service_fn(move |request: axum::extract::Request| {
        let (handler, delivery) = (handler.clone(), o3o_webhook_axum::Delivery::of(&request).unwrap());
        async move {
            match handler(delivery).await {
                Err(error) if !error.is_permanent() => Err(std::io::Error::other(error.to_string())),
                answer => Ok(answer.into_response().map(|_| String::new())),
            }
        }
    });
    let service = hyper_util::service::TowerToHyperService::new(WebhookLayer::new(receiver).layer(plain));
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let (server, service) =
                (hyper_util::server::conn::auto::Builder::new(TokioExecutor::new()), service.clone());
            tokio::spawn(async move { server.serve_connection(TokioIo::new(socket), service).await });
        }
    });
}

fn serve_actix(listener: tokio::net::TcpListener, receiver: Receiver, script: Arc<Script>) {
    use actix_web::{App, HttpServer, http, web};
    let handler = async |callback: Callback, script: web::Data<Script>| {
        // An `Rc`, to show that the handler need not be `Send`.
        let script = Rc::new(script);
        let run = async move |delivery| {
            let status = script.run(&delivery).await.map_err(o3o_webhook_actix::HandlerError::new)?;
            Ok(http::StatusCode::from_u16(status)?)
        };
        callback.handle(run).await
    };
    let app = move || {
        App::new()
            .app_data(receiver.clone())
            .app_data(web::Data::from(script.clone()))
            .route("/o3o/callback", web::post().to(handler))
    };
    tokio::spawn(HttpServer::new(app).workers(2).disable_signals().listen(listener.into_std().unwrap()).unwrap().run());
}
