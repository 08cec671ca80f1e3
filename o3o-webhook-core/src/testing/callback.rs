//! Callbacks as O3O would send them.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::base::clock;
use crate::client::{Client, FetchError};
use crate::event::Checksum;
use crate::event::delivery::Delivery;
use crate::verify::headers;
use crate::verify::secrets::{Secrets, Sender};
use crate::verify::verifier::Verifier;

/// One delivery of one event, with every documented field filled in.
///
/// Each request made from it is an attempt: the same delivery id, newly signed.
#[derive(Clone)]
#[must_use]
pub struct TestCallback {
    pub(super) event: String,
    pub(super) json: Value,
    raw: Option<Bytes>,
    id: String,
    secrets: Secrets,
    signed_at: Option<Timestamp>,
}

impl TestCallback {
    /// `document.saved`. Its file differs by key and version, and its link leads nowhere.
    pub fn saved(key: &str, version: u64) -> Self {
        let user = json!({ "id": "u-1", "name": "Đỗ Minh Châu" });
        Self::document("saved", key, version).field("users", json!([user])).field("savedBy", user)
    }

    /// `document.closed`, naming the same file as the save of that version, or none for version 0.
    pub fn closed(key: &str, version: u64) -> Self {
        let closed = Self::document("closed", key, version);
        if version == 0 { closed.field("url", ()).field("size", 0).field("sha256", "") } else { closed }
    }

    /// `job.done`, with one output.
    pub fn job_done(id: &str) -> Self {
        let output = json!({
            "file_id": "file_1", "url": "http://o3o.invalid/v1/files/file_1", "filename": "kết quả.pdf", "format": "pdf",
            "content_type": "application/pdf", "pages": 1, "expires_at": iso(tomorrow()),
        });
        Self::job(id, "done").field("outputs", json!([output])).content(id)
    }

    /// `job.failed`.
    pub fn job_failed(id: &str) -> Self {
        Self::job(id, "failed")
            .field("error", json!({ "code": "test_failure", "message": "The job failed on purpose." }))
    }

    /// Any bytes at all, under this `X-O3O-Event`. The setters for fields do not affect them.
    pub fn raw(event: &str, body: impl Into<Bytes>) -> Self {
        Self { raw: Some(body.into()), ..Self::new(event.to_owned(), Value::Null) }
    }

    fn new(event: String, json: Value) -> Self {
        let id = crate::event::delivery::uuid(fastrand::u128(..).to_le_bytes());
        Self { event, json, raw: None, id, secrets: super::secrets(), signed_at: None }
    }

    fn document(status: &str, key: &str, version: u64) -> Self {
        let json = json!({
            "status": status, "key": key, "version": version, "fileType": "docx", "title": "Kế hoạch quý.docx",
            "url": format!("http://o3o.invalid/o3o/embed/files/doc_1?v={version}&exp=1&sig=5ec2e7"),
            "users": [], "savedBy": null, "autosave": false, "final": false, "modifiedByUser": true,
            "timestamp": iso(Timestamp::now()),
        });
        Self::new(format!("document.{status}"), json).content(format!("{key} version {version}"))
    }

    fn job(id: &str, status: &str) -> Self {
        let (event, now) = (format!("job.{status}"), iso(Timestamp::now()));
        let job = json!({
            "id": id, "kind": "convert", "status": status, "created_at": now, "started_at": now, "finished_at": now,
            "expires_at": iso(tomorrow()), "outputs": [], "error": null,
        });
        Self::new(event.clone(), json!({ "event": event, "job": job }))
    }

    /// Sets a field of the document or job, by O3O's name for it. `status` renames a document event.
    pub fn field(mut self, name: &str, value: impl Into<Value>) -> Self {
        let value = value.into();
        match (self.json.get_mut("job"), value.as_str()) {
            (Some(job), _) => job[name] = value,
            (None, status) => {
                if let ("status", Some(status)) = (name, status) {
                    self.event = format!("document.{status}");
                }
                self.json[name] = value;
            }
        }
        self
    }

    /// Sets the file's size and sha256 to those of `content`. [`StandIn::host`](super::StandIn::host) also serves it.
    pub fn content(self, content: impl AsRef<[u8]>) -> Self {
        self.file_field("size", content.as_ref().len()).file_field("sha256", Checksum::of(content).to_string())
    }

    /// Sets a field of the file: the document's own, or that of a job's first output.
    pub fn file_field(mut self, name: &str, value: impl Into<Value>) -> Self {
        let pointer = if self.json.get("job").is_some() { "/job/outputs/0" } else { "" };
        if let Some(file) = self.json.pointer_mut(pointer) {
            file[name] = value.into();
        }
        self
    }

    /// Dates both the event and its signature, to go with a [`ManualClock`](super::ManualClock).
    pub fn at(self, time: Timestamp) -> Self {
        self.happened_at(time).signed_at(time)
    }

    /// Dates the event alone.
    pub fn happened_at(self, time: Timestamp) -> Self {
        let name = if self.json.get("job").is_some() { "finished_at" } else { "timestamp" };
        self.field(name, iso(time))
    }

    /// Dates the signature alone. By default each request is signed when it is made.
    pub fn signed_at(self, time: Timestamp) -> Self {
        Self { signed_at: Some(time), ..self }
    }

    /// Signs with the sender's first secret in `secrets`. If it has none the request is unsigned, as O3O's would be.
    pub fn signed_with(self, secrets: Secrets) -> Self {
        Self { secrets, ..self }
    }

    /// Replaces the random `X-O3O-Delivery`.
    pub fn delivery_id(self, id: impl Into<String>) -> Self {
        Self { id: id.into(), ..self }
    }

    /// Whose event it is.
    pub fn sender(&self) -> Sender {
        Sender::of_event(&self.event)
    }

    /// The body.
    pub fn body(&self) -> Bytes {
        self.raw.clone().unwrap_or_else(|| self.json.to_string().into())
    }

    /// The headers of one attempt.
    pub fn headers(&self) -> Vec<(&'static str, String)> {
        let (sender, body) = (self.sender(), self.body());
        let timestamp = self.signed_at.unwrap_or_else(Timestamp::now).as_second().to_string();
        let tag = self.secrets.of(sender).next().map(|secret| secret.key.sign(timestamp.as_bytes(), &body));
        let agent = if sender == Sender::Gate { "O3O-Gate/1.0" } else { "O3O-DocBuilder/1.0" };
        let mut all = vec![
            ("content-type", "application/json; charset=utf-8".to_owned()),
            ("content-length", body.len().to_string()),
            ("user-agent", agent.to_owned()),
            (headers::EVENT, self.event.clone()),
            (headers::DELIVERY, self.id.clone()),
            (headers::TIMESTAMP, timestamp),
        ];
        all.extend(tag.map(|tag| (headers::SIGNATURE, format!("sha256={}", const_hex::encode(tag)))));
        all
    }

    /// One attempt, for tower's `oneshot`. Panics if `uri` is not one.
    pub fn request(&self, uri: &str) -> http::Request<Full<Bytes>> {
        self.try_request(uri).expect("the URI, event name and delivery id are valid")
    }

    fn try_request(&self, uri: &str) -> http::Result<http::Request<Full<Bytes>>> {
        let request = self
            .headers()
            .into_iter()
            .fold(http::Request::post(uri), |request, (name, value)| request.header(name, value));
        request.body(self.body().into())
    }

    /// The event as a handler gets it, to call one directly. Panics if a receiver would refuse it.
    ///
    /// For an axum handler, add `.into()`.
    pub fn delivery(&self) -> Delivery {
        let (request, body) = (self.request("/"), self.body());
        let verified = Verifier::new(self.secrets.clone()).tolerance(Duration::MAX).verify(
            request.headers(),
            &body,
            Timestamp::now(),
        );
        verified.and_then(|verified| verified.parse()).expect("the callback is valid")
    }

    /// One attempt over real HTTP, with O3O's patience of 10 seconds. Returns the status and the body.
    pub async fn post(&self, url: &str) -> Result<(http::StatusCode, String), FetchError> {
        let request = self.try_request(url).map_err(|error| FetchError::Network(error.into()))?;
        let secure = request.uri().scheme_str() == Some("https");
        let mut client = Client::new(secure).map_err(|error| FetchError::Network(error.into()))?;
        client.stall_timeout = Duration::from_secs(10);
        let (parts, body) = client.send(request).await?.into_parts();
        // O3O ignores the body, so a bad one is no failure.
        let body = client.read(body, 64 << 10).await.unwrap_or_default();
        Ok((parts.status, String::from_utf8_lossy(&body).into_owned()))
    }
}

/// Such as `document.saved "report-7" v2`.
impl std::fmt::Debug for TestCallback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.event)?;
        if let Some(subject) = self.json["key"].as_str().or(self.json["job"]["id"].as_str()) {
            write!(f, " {subject:?}")?;
        }
        self.json["version"].as_u64().map_or(Ok(()), |version| write!(f, " v{version}"))
    }
}

fn iso(time: Timestamp) -> String {
    format!("{time:.0}")
}

fn tomorrow() -> Timestamp {
    clock::after(Timestamp::now(), Duration::from_secs(24 * 3600))
}
