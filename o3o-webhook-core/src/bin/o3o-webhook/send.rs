//! `send` and `simulate`: the tool plays O3O.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use o3o_webhook_core::testing::{Faults, StandIn, TestCallback};
use o3o_webhook_core::{Secrets, Sender};

use crate::Result;
use crate::terminal::{read, say};

#[derive(Args)]
struct Target {
    /// The receiver's callback URL
    #[arg(long, value_name = "URL", value_parser = http_url)]
    to: String,
    /// The document key or job id [default: a new one]
    #[arg(long)]
    key: Option<String>,
    /// The port on 127.0.0.1 that serves the links; make it the receiver's base URL for O3O [default: any]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    /// How long `simulate` and `send --file` keep serving after the answer, until the file is fetched
    #[arg(long, value_name = "SECONDS", default_value_t = 5)]
    wait: u64,
}

pub fn http_url(text: &str) -> std::result::Result<String, &'static str> {
    let is_http = text.parse::<http::Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    is_http.then(|| text.to_owned()).ok_or("expected a URL that starts with http:// or https://")
}

impl Target {
    fn key(&self) -> String {
        self.key.clone().unwrap_or_else(|| format!("test-{:08x}", fastrand::u32(..)))
    }

    async fn stand_in(&self) -> Result<StandIn> {
        let secrets = Secrets::from_env()?;
        let o3o = StandIn::start_on(self.port)
            .await
            .map_err(|error| format!("cannot serve on port {}: {error}", self.port))?;
        Ok(o3o.signing_with(secrets).accepting_any_credentials())
    }

    /// A receiver in inbox mode answers first and downloads afterwards.
    async fn linger(&self, o3o: &StandIn, callbacks: &[TestCallback]) -> Result {
        let fetched = async {
            while !callbacks.iter().any(|callback| o3o.was_fetched(callback)) {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        match tokio::time::timeout(Duration::from_secs(self.wait), fetched).await {
            Ok(()) => say("the file was fetched"),
            Err(_) => say(format!("nobody fetched the file from {} within {} s", o3o.url(), self.wait)),
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Saved,
    Closed,
    JobDone,
    JobFailed,
}

#[derive(Args)]
pub struct Send {
    event: Kind,
    #[command(flatten)]
    target: Target,
    /// The document's version
    #[arg(long, value_name = "N", default_value_t = 1)]
    version: u64,
    /// The file that the link serves
    #[arg(long)]
    file: Option<PathBuf>,
}

impl Send {
    pub async fn run(self) -> Result {
        let key = self.target.key();
        let (mut callback, has_file, name_field) = match self.event {
            Kind::Saved if self.version == 0 => return Err("saves count from version 1".into()),
            Kind::Saved => (TestCallback::saved(&key, self.version), true, "title"),
            Kind::Closed => (TestCallback::closed(&key, self.version), self.version > 0, "title"),
            Kind::JobDone => (TestCallback::job_done(&key), true, "filename"),
            Kind::JobFailed => (TestCallback::job_failed(&key), false, "filename"),
        };
        let mut content = format!("{key} version {}", self.version).into_bytes();
        if let Some(path) = &self.file {
            if !has_file {
                return Err("this event has no file, so --file makes no sense".into());
            }
            content = read(path)?;
            let text = |part: Option<&std::ffi::OsStr>| part.unwrap_or_default().to_string_lossy().into_owned();
            let type_field = if name_field == "title" { "fileType" } else { "format" };
            callback =
                callback.file_field(name_field, text(path.file_name())).file_field(type_field, text(path.extension()));
        }
        let o3o = self.target.stand_in().await?;
        let callback = o3o.host(callback, content);
        let (status, body) = post(&callback, &self.target.to).await?;
        say(format!("{callback:?}: {status} {body}").trim_end())?;
        if !status.is_success() {
            return Err("the receiver did not answer 2xx".into());
        }
        if self.file.is_some() { self.target.linger(&o3o, &[callback]).await } else { Ok(()) }
    }
}

pub async fn post(callback: &TestCallback, url: &str) -> Result<(http::StatusCode, String)> {
    require_secret(callback)?;
    Ok(callback.post(url).await?)
}

fn require_secret(callback: &TestCallback) -> Result {
    let is_signed = callback.headers().iter().any(|(name, _)| *name == "x-o3o-signature");
    if is_signed { Ok(()) } else { Err(format!("set {} to sign this event", callback.sender().variable()).into()) }
}

#[derive(Args)]
pub struct Simulate {
    #[command(flatten)]
    target: Target,
    /// Repeats an earlier run [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// How many saves come before the close
    #[arg(long, value_name = "N", default_value_t = 6, value_parser = clap::value_parser!(u16).range(1..=1000))]
    saves: u16,
}

impl Simulate {
    pub async fn run(self) -> Result {
        let (o3o, key) = (self.target.stand_in().await?.time_scale(100), self.target.key());
        let mut session: Vec<_> =
            (1..=self.saves).map(|version| o3o.save(&key, format!("{key} version {version}"))).collect();
        let last = session.pop().map(|save| save.field("final", true));
        session.extend(last.into_iter().chain([o3o.close(&key)]));
        require_secret(&session[0])?;

        let seed = self.seed.unwrap_or_else(|| fastrand::u64(..100_000));
        say(format!("seed {seed}"))?;
        let attempts = o3o.deliver(&self.target.to, &session, Faults::unruly(seed)).await;
        for attempt in &attempts {
            let answer = match &attempt.answer {
                Some(Ok(status)) => status.to_string(),
                Some(Err(error)) => error.to_string(),
                None => "lost on the way".to_owned(),
            };
            say(format!("{:>4} s  {:?}: {answer}", attempt.at.as_secs(), session[attempt.callback]))?;
        }
        let is_accepted = |index| attempts.iter().any(|attempt| attempt.callback == index && attempt.is_accepted());
        if let Some(lost) = attempts.iter().find(|attempt| attempt.answer.is_some() && !is_accepted(attempt.callback)) {
            return Err(format!("the receiver never accepted {:?}", session[lost.callback]).into());
        }

        let stranger = Secrets::new(Sender::Gate, fastrand::u128(..).to_string())?;
        let (status, _) =
            TestCallback::saved(&format!("{key}-forged"), 1).signed_with(stranger).post(&self.target.to).await?;
        say(format!("a forged save: {status}"))?;
        if status.is_success() {
            return Err("the receiver accepted a forged callback".into());
        }
        // The last version may be fetched through its save's link or through the close's.
        self.target.linger(&o3o, &session[session.len() - 2..]).await
    }
}
