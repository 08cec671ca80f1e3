//! Asks DocBuilder about a job.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::base::config_error::ConfigError;
use crate::client::{BaseUrl, Client, FetchError};
use crate::event::delivery::Delivery;
use crate::event::{Checksum, Event, Job};
use crate::tokens::Credentials;
use crate::verify::secrets::Sender;

const PATH_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
const MAX_ANSWER: usize = 1 << 20;

/// Looks up DocBuilder jobs, to catch up on one whose callback never came.
///
/// ```
/// # use o3o_webhook_core::{HandlerError, Receiver, auth::DocBuilder};
/// # async fn example(docbuilder: DocBuilder, receiver: Receiver) -> Result<(), HandlerError> {
/// if let Some(delivery) = docbuilder.job("job_51c0").await?.delivery {
///     receiver.enqueue(delivery).await?;
/// }
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct DocBuilder {
    client: Client,
    base: BaseUrl,
    credentials: Credentials,
}

/// The answer to `GET /v1/jobs/{id}`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct JobReport {
    /// The job.
    pub job: Job,
    /// Where its callback stands, if it has one.
    pub callback: Option<CallbackState>,
    /// How often O3O has tried the callback.
    pub callback_attempts: Option<u64>,
    /// For a finished job, the event that its callback carries. Give it to
    /// [`Receiver::enqueue`](crate::Receiver::enqueue) or [`handle`](crate::Receiver::handle): the
    /// job is handled once, whether or not the callback also comes.
    pub delivery: Option<Delivery>,
}

/// How far O3O has come with a job's callback.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CallbackState {
    /// It will try, or try again.
    Pending,
    /// It got a 2xx.
    Delivered,
    /// It has given up.
    Failed,
}

impl DocBuilder {
    /// `base` is O3O's address as this application reaches it.
    pub fn new(base: &str, credentials: impl Into<Credentials>) -> Result<Self, ConfigError> {
        let base = BaseUrl::parse(base, "O3O's base URL")?;
        Ok(Self { client: Client::new(base.is_secure())?, base, credentials: credentials.into() })
    }

    /// Trusts the certificates in this PEM text instead of the system's roots, as `curl --cacert` does.
    pub fn root_certificates(mut self, pem: impl AsRef<[u8]>) -> Result<Self, ConfigError> {
        self.client.trust_only(pem.as_ref())?;
        Ok(self)
    }

    /// Fetches a job's current state.
    pub async fn job(&self, id: &str) -> Result<JobReport, FetchError> {
        let uri = self.base.join(&format!("/v1/jobs/{}", utf8_percent_encode(id, PATH_SEGMENT)))?;
        let body = self.client.get(uri, Some(&self.credentials)).await?;
        let answer = serde_json::from_slice(&self.client.read(body, MAX_ANSWER).await?);
        report(id, &answer.map_err(|error| FetchError::Unreadable(error.to_string()))?)
    }
}

fn report(id: &str, answer: &Value) -> Result<JobReport, FetchError> {
    let event = if answer["status"] == "failed" { "job.failed" } else { "job.done" };
    let delivery_id = crate::event::delivery::uuid(Checksum::of_parts(&[id.as_bytes(), event.as_bytes()]).short());
    let body = json!({ "event": event, "job": answer }).to_string();
    let delivery = Delivery::trusted(delivery_id, Sender::DocBuilder, body.into(), true).ok();
    let job = match delivery.as_ref().map(Delivery::event) {
        Some(Event::JobDone(job) | Event::JobFailed(job)) if job.id == id => job.clone(),
        _ => return Err(FetchError::Unreadable("it is not the job that was asked for".to_owned())),
    };
    // O3O names the three states, but not the member that holds one, so they are found by value.
    let callback = &answer["callback"];
    let mut values = callback.as_object().into_iter().flat_map(|members| members.values()).chain([callback]);
    Ok(JobReport {
        callback: values.find_map(|value| serde::Deserialize::deserialize(value).ok()),
        callback_attempts: callback["attempts"].as_u64(),
        delivery: delivery.filter(|_| matches!(job.status.as_str(), "done" | "failed")),
        job,
    })
}
