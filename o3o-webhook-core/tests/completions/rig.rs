//! A receiver whose handler hands each call to the test, which plays the application.

use std::time::Duration;

use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{Delivery, HandlerError, Receiver, ReceiverBuilder, Worker, store};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use crate::sql::{Sql, new_database};

pub const LEASE: Duration = Duration::from_secs(1);
pub const EFFECT: &str = "INSERT INTO effects VALUES (1)";
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum Database {
    Sqlite,
    Postgres,
    Pgbouncer,
}

#[derive(Clone, Copy)]
pub enum Mode {
    Inline,
    Worker,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum End {
    Ok,
    Err,
    Permanent,
    Panic,
    /// Needs [`Rig::with_time_limit`].
    TimeLimit,
}

/// A handler call, which lasts until it is told how to end.
pub struct Call {
    pub delivery: Delivery,
    pub token: String,
    end: oneshot::Sender<End>,
}

impl Call {
    /// Returns the token.
    pub async fn end(mut self, end: End) -> String {
        match end {
            End::TimeLimit => timeout(PATIENCE, self.end.closed()).await.expect("the handler is dropped"),
            end => self.end.send(end).expect("the handler is still running"),
        }
        self.token
    }
}

async fn handler(calls: mpsc::UnboundedSender<Call>, delivery: Delivery) -> Result<(), HandlerError> {
    let ((end, ending), token) = (oneshot::channel(), delivery.completion()?.expose().to_owned());
    calls.send(Call { delivery, token, end }).map_err(|_| "the test is over")?;
    match ending.await? {
        End::Ok => Ok(()),
        End::Err => Err("on purpose".into()),
        End::Permanent => Err(HandlerError::permanent("on purpose")),
        End::Panic | End::TimeLimit => panic!("on purpose"),
    }
}

/// A call in a replica that is frozen, lease renewal and all, until this is dropped.
pub struct Frozen {
    pub token: String,
    _thaw: std::sync::mpsc::Sender<()>,
}

pub struct Rig {
    pub receiver: Receiver,
    pub location: String,
    pub sql: Sql,
    mode: Mode,
    has_worker: bool,
    calls: (mpsc::UnboundedSender<Call>, mpsc::UnboundedReceiver<Call>),
    _folder: tempfile::TempDir,
}

async fn builder(location: &str) -> ReceiverBuilder {
    Receiver::builder(testing::secrets(), store::open(location).await.unwrap()).first_retry(Duration::from_millis(20))
}

impl Rig {
    pub async fn new(database: Database, mode: Mode) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let location = match database {
            Database::Sqlite => format!("sqlite:{}/o3o.db", folder.path().display()),
            Database::Postgres => new_database("O3O_TEST_POSTGRES").await.unwrap(),
            Database::Pgbouncer => new_database("O3O_TEST_PGBOUNCER").await.unwrap(),
        };
        let (receiver, sql) = (builder(&location).await.build().unwrap(), Sql::connect(&location).await.unwrap());
        sql.run("CREATE TABLE effects (n integer)").await.unwrap();
        Self { receiver, location, sql, mode, has_worker: false, calls: mpsc::unbounded_channel(), _folder: folder }
    }

    /// Replaces the receiver, before anything is sent.
    pub async fn with(self, settings: impl FnOnce(ReceiverBuilder) -> ReceiverBuilder) -> Self {
        Self { receiver: settings(builder(&self.location).await).build().unwrap(), ..self }
    }

    pub async fn with_time_limit(self) -> Self {
        self.with(|builder| builder.handler_timeout(Duration::from_secs(3))).await
    }

    pub async fn send(&mut self, callback: &TestCallback) {
        let (receiver, calls, delivery) = (self.receiver.clone(), self.calls.0.clone(), callback.delivery());
        let handler = move |delivery| handler(calls.clone(), delivery);
        if let Mode::Inline = self.mode {
            let (request, body) = (callback.request("/"), futures_util::stream::iter([Ok::<_, ()>(callback.body())]));
            let delivery =
                receiver.receive_at(o3o_webhook_core::Address::default(), request.headers(), body).await.unwrap();
            tokio::spawn(async move { receiver.handle(delivery, handler).await });
            return;
        }
        receiver.enqueue(delivery).await.unwrap();
        if !std::mem::replace(&mut self.has_worker, true) {
            let worker = Worker::new(receiver, handler).poll_interval(Duration::from_millis(20));
            tokio::spawn(worker.run(std::future::pending::<()>()));
        }
    }

    pub async fn next_call(&mut self) -> Call {
        timeout(PATIENCE, self.calls.1.recv()).await.expect("a call starts").unwrap()
    }

    pub async fn call(&mut self, callback: &TestCallback) -> Call {
        self.send(callback).await;
        self.next_call().await
    }

    /// Use it before `send`, whose worker could otherwise get there first.
    pub async fn frozen_call(&self, callback: &TestCallback) -> Frozen {
        let (location, delivery) = (self.location.clone(), callback.delivery());
        let ((calls, mut started), (thaw, thawed)) = (mpsc::unbounded_channel(), std::sync::mpsc::channel());
        let (tell, token) = oneshot::channel();
        let replica = async move {
            let receiver = builder(&location).await.lease(LEASE).build().unwrap();
            tokio::spawn(async move { receiver.handle(delivery, move |it| handler(calls.clone(), it)).await });
            let call: Call = started.recv().await.unwrap();
            tell.send(call.token.clone()).unwrap();
            // This blocks the replica's only thread.
            let _ = thawed.recv();
        };
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::spawn(move || runtime().block_on(replica));
        Frozen { token: token.await.unwrap(), _thaw: thaw }
    }

    /// Opens a transaction with one effect and the completion.
    pub async fn begin(&self, token: impl Into<Option<&str>>) -> Result<(), String> {
        self.sql.begin().await.unwrap();
        self.sql.run(EFFECT).await.unwrap();
        self.sql.complete(token).await
    }

    pub async fn commit(&self, token: &str) {
        self.begin(token).await.unwrap();
        self.sql.run("COMMIT").await.unwrap();
    }

    /// The statement fails, and even an application that commits regardless leaves no effect.
    pub async fn assert_refused(&self, token: impl Into<Option<&str>>) {
        let (token, before) = (token.into(), self.effects().await);
        assert_eq!(self.begin(token).await, Err(self.refusal()), "{token:?}");
        let _ = self.sql.run("COMMIT").await;
        assert_eq!(self.effects().await, before, "{token:?}");
    }

    pub fn refusal(&self) -> String {
        let code = if matches!(self.sql, Sql::Postgres(_)) { " (23514)" } else { "" };
        format!("the o3o completion token is used up, dead or made up{code}")
    }

    pub async fn effects(&self) -> i64 {
        self.sql.number("SELECT count(*) FROM effects").await.unwrap()
    }

    pub async fn assert_no_call_for(&mut self, time: Duration) {
        sleep(time).await;
        assert_eq!(self.calls.1.try_recv().ok().map(|call| format!("{:?}", call.delivery)), None);
    }

    /// The inbox empties with no further call, and leaves this many effects in all.
    pub async fn assert_settles_at(&mut self, effects: i64) {
        let emptied = async {
            while !self.receiver.inbox().list(0, 1).await.unwrap().is_empty() {
                self.assert_no_call_for(Duration::from_millis(10)).await;
            }
        };
        timeout(PATIENCE, emptied).await.expect("the inbox empties");
        assert_eq!(self.effects().await, effects);
    }
}

pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let met = async {
        while !condition().await {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(PATIENCE, met).await.expect(what);
}
