//! A stand-in for an O3O server, built from O3O's published pages.

mod schedule;
mod server;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

pub use schedule::{Attempt, Faults};

use super::{JWT_SECRET, TestCallback};
use crate::auth::{EmbedConfig, EmbedTokens, TokenError};
use crate::base::clock::{self, Clock};
use crate::event::Checksum;
use crate::verify::secrets::Secrets;

const LINK_LIFE: Duration = Duration::from_secs(24 * 3600);

/// Plays O3O on 127.0.0.1: serves files and jobs, and delivers callbacks. It stops when dropped.
///
/// Links expire after 24 hours. Jobs and their files need [`API_KEY`](super::API_KEY), or a token
/// signed with [`JWT_SECRET`].
///
/// ```
/// # use o3o_webhook_core::testing::{Faults, StandIn};
/// # async fn example(callback_url: &str) -> std::io::Result<()> {
/// let o3o = StandIn::start().await?;
/// let session = [o3o.save("plan", "draft"), o3o.save("plan", "final"), o3o.close("plan")];
/// o3o.deliver(callback_url, &session, Faults::unruly(7)).await;
/// # Ok(()) }
/// ```
pub struct StandIn {
    url: String,
    secrets: Secrets,
    time_scale: u32,
    world: Arc<Mutex<World>>,
    _server: JoinSet<()>,
}

#[derive(Default)]
struct World {
    /// By path and query.
    files: HashMap<String, Hosted>,
    jobs: HashMap<String, Value>,
    last_saves: HashMap<String, (u64, Bytes)>,
    /// How much older links are than the clock says.
    skipped: Duration,
    /// How far its clock is ahead of the system's.
    waited: Duration,
    accepts_any_credentials: bool,
}

struct Hosted {
    content: Bytes,
    expires: Timestamp,
    fetched: bool,
}

impl World {
    fn now(&self) -> Timestamp {
        clock::after(self.clock(), self.skipped)
    }

    fn clock(&self) -> Timestamp {
        clock::after(Timestamp::now(), self.waited)
    }
}

struct SharedClock(Arc<Mutex<World>>);

impl Clock for SharedClock {
    fn now(&self) -> Timestamp {
        self.0.lock().clock()
    }
}

impl std::fmt::Debug for SharedClock {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("StandInClock")
    }
}

impl StandIn {
    /// Starts on a free port.
    pub async fn start() -> io::Result<Self> {
        Self::start_on(0).await
    }

    /// Starts on this port, for an application whose base URL for O3O is fixed.
    pub async fn start_on(port: u16) -> io::Result<Self> {
        let listener = TcpListener::bind(("127.0.0.1", port)).await?;
        let (url, world, mut server) = (format!("http://{}", listener.local_addr()?), Arc::default(), JoinSet::new());
        server.spawn(server::serve(listener, Arc::clone(&world)));
        Ok(Self { url, secrets: super::secrets(), time_scale: 1000, world, _server: server })
    }

    /// Signs its callbacks with these instead of the [test secrets](super::secrets).
    pub fn signing_with(self, secrets: Secrets) -> Self {
        Self { secrets, ..self }
    }

    /// How many times faster than O3O it goes through a retry schedule. Default: 1,000.
    pub fn time_scale(self, factor: u32) -> Self {
        Self { time_scale: factor.max(1), ..self }
    }

    /// Takes any bearer credential as valid, for an application that has its real key configured.
    pub fn accepting_any_credentials(self) -> Self {
        self.world.lock().accepts_any_credentials = true;
        self
    }

    /// The base URL, for a downloader or a job lookup.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Checks an embed token as the gate does when an editor opens, and returns the config in it.
    pub fn open_editor(&self, token: &str) -> Result<EmbedConfig, TokenError> {
        let mut claims =
            EmbedTokens::new(JWT_SECRET).expect("the test secret is valid").check(token, Timestamp::now())?;
        claims.retain(|name, _| name != "iat" && name != "exp");
        serde_json::from_value(claims.into()).map_err(|_| TokenError::Claim("document"))
    }

    /// Stores the document's next version, and returns its callback, not yet sent.
    pub fn save(&self, key: &str, content: impl Into<Bytes>) -> TestCallback {
        let (version, content) = {
            let mut world = self.world.lock();
            let last = world.last_saves.entry(key.to_owned()).or_default();
            *last = (last.0 + 1, content.into());
            last.clone()
        };
        self.host(TestCallback::saved(key, version), content)
    }

    /// The callback for everyone having left the document.
    pub fn close(&self, key: &str) -> TestCallback {
        let (version, content) = self.world.lock().last_saves.get(key).cloned().unwrap_or_default();
        self.host(TestCallback::closed(key, version), content)
    }

    /// The last person edits for a moment and leaves: a final save, and its `closed` half a minute later.
    ///
    /// That time passes at once on the stand-in's [`clock`](Self::clock), which the receiver must share.
    pub fn leave(&self, key: &str, content: impl Into<Bytes>) -> [TestCallback; 2] {
        self.wait(Duration::from_secs(5));
        let save = self.save(key, content).field("final", true);
        self.wait(Duration::from_secs(30));
        [save.signed_at(self.clock().now()), self.close(key)]
    }

    /// What somebody sees who opens this key again, closed or not. With `None`, O3O would fetch `document.url`.
    pub fn reopen(&self, key: &str) -> Option<Bytes> {
        self.world.lock().last_saves.get(key).map(|(_, content)| content.clone())
    }

    /// Forgets every key, as O3O may when its container is recreated, and lets some seconds pass. The next
    /// save of each is version 1. Links go on working.
    pub fn restart(&self) {
        self.world.lock().last_saves.clear();
        self.wait(Duration::from_secs(5));
    }

    /// The time by which it dates callbacks: the system's, plus all that it has [waited](Self::wait).
    /// Give it to [`ReceiverBuilder::clock`](crate::ReceiverBuilder::clock).
    pub fn clock(&self) -> impl Clock + use<> {
        SharedClock(self.world.clone())
    }

    /// Moves its [`clock`](Self::clock) forward.
    pub fn wait(&self, duration: Duration) {
        let mut world = self.world.lock();
        world.waited = world.waited.saturating_add(duration);
    }

    /// Ends a job with one output.
    pub fn finish_job(&self, id: &str, content: impl Into<Bytes>) -> TestCallback {
        self.host(TestCallback::job_done(id), content)
    }

    /// Ends a job in an error.
    pub fn fail_job(&self, id: &str) -> TestCallback {
        self.host(TestCallback::job_failed(id), "")
    }

    /// Adopts any callback: its link now serves `content`, and its job can be looked up.
    pub fn host(&self, callback: TestCallback, content: impl Into<Bytes>) -> TestCallback {
        let (mut callback, content, mut world) =
            (callback.signed_with(self.secrets.clone()), content.into(), self.world.lock());
        if !world.waited.is_zero() {
            callback = callback.at(world.clock());
        }
        let expires = clock::after(world.now(), LINK_LIFE);
        if link(&callback).is_some() {
            let signature = format!("{:016x}", fastrand::u64(..));
            let target = if let Some(key) = callback.json["key"].as_str() {
                let (document, version) = (Checksum::of(key), &callback.json["version"]);
                format!("/o3o/embed/files/doc_{document:.32}?v={version}&exp={}&sig={signature}", expires.as_second())
            } else {
                callback = callback.file_field("file_id", format!("file_{signature}"));
                format!("/v1/files/file_{signature}")
            };
            callback = callback.content(&content).file_field("url", format!("{}{target}", self.url));
            world.files.insert(target, Hosted { content, expires, fetched: false });
        }
        if let Some(id) = callback.json["job"]["id"].as_str() {
            let mut job = callback.json["job"].clone();
            job["callback"] = json!({ "status": "pending", "attempts": 0 });
            world.jobs.insert(id.to_owned(), job);
        }
        callback
    }

    /// Whether anybody has asked for the file of this callback, and been given it.
    pub fn was_fetched(&self, callback: &TestCallback) -> bool {
        let target = link(callback).and_then(|link| link.strip_prefix(&self.url));
        target.is_some_and(|target| self.world.lock().files.get(target).is_some_and(|file| file.fetched))
    }

    /// Ages the links that exist now, so that they expire sooner.
    pub fn advance(&self, duration: Duration) {
        let mut world = self.world.lock();
        world.skipped = world.skipped.saturating_add(duration);
    }
}

fn link(callback: &TestCallback) -> Option<&str> {
    callback.json["url"].as_str().or(callback.json["job"]["outputs"][0]["url"].as_str())
}

impl std::fmt::Debug for StandIn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("StandIn").field("url", &self.url).finish_non_exhaustive()
    }
}
