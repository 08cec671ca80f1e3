//! Fetches the files that events point at, and checks them.

use std::path::Path;
use std::time::Duration;

use sha2::{Digest, Sha256};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::atomic_file::AtomicFile;
use crate::base::config_error::ConfigError;
use crate::client::{BaseUrl, Client, FetchError};
use crate::event::{Checksum, Document, File, Output, Saved};
use crate::tokens::Credentials;

/// Downloads saved documents and job outputs, and checks their size and SHA-256.
///
/// It connects to one base URL and nowhere else, whatever a link or a redirect says.
///
/// ```
/// # use o3o_webhook_core::{Checksum, Downloader, HandlerError, Saved};
/// # async fn example(saved: &Saved) -> Result<(), HandlerError> {
/// let downloader = Downloader::new("http://o3o:8080")?.public_base("https://example.com/office")?;
/// // A key can hold `../`, so it is hashed rather than used as a file name.
/// downloader.to_path(saved, format!("documents/{}", Checksum::of(&saved.key))).await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Downloader {
    client: Client,
    base: BaseUrl,
    public_base: Option<BaseUrl>,
    credentials: Option<Credentials>,
}

/// What a [`Downloader`] takes: a reference to a [`Saved`], a [`Document`] or a job's [`Output`].
#[derive(Debug, Clone, Copy)]
pub struct Downloadable<'a> {
    file: Option<&'a File>,
    needs_credentials: bool,
}

impl<'a> From<&'a Document> for Downloadable<'a> {
    fn from(document: &'a Document) -> Self {
        Self { file: document.file(), needs_credentials: false }
    }
}

impl<'a> From<&'a Saved> for Downloadable<'a> {
    fn from(saved: &'a Saved) -> Self {
        Self::from(&**saved)
    }
}

impl<'a> From<&'a Output> for Downloadable<'a> {
    fn from(output: &'a Output) -> Self {
        Self { file: output.file(), needs_credentials: true }
    }
}

impl Downloader {
    /// `base` is O3O's address as this application reaches it.
    pub fn new(base: &str) -> Result<Self, ConfigError> {
        let base = BaseUrl::parse(base, "O3O's base URL")?;
        Ok(Self { client: Client::new(base.is_secure())?, base, public_base: None, credentials: None })
    }

    /// The base that O3O writes into links, if it differs. Such links are fetched from the first base.
    pub fn public_base(self, base: &str) -> Result<Self, ConfigError> {
        Ok(Self { public_base: Some(BaseUrl::parse(base, "O3O's public base URL")?), ..self })
    }

    /// Trusts the certificates in this PEM text instead of the system's roots, as `curl --cacert` does.
    pub fn root_certificates(mut self, pem: impl AsRef<[u8]>) -> Result<Self, ConfigError> {
        self.client.trust_only(pem.as_ref())?;
        Ok(self)
    }

    /// An API key or a token signer for DocBuilder. They are sent for job outputs, and only for those.
    pub fn credentials(self, credentials: impl Into<Credentials>) -> Self {
        Self { credentials: Some(credentials.into()), ..self }
    }

    /// How long the TCP connection may take. Default: 10 s, which allows for a few lost packets.
    pub fn connect_timeout(mut self, limit: Duration) -> Self {
        self.client.set_connect_timeout(limit);
        self
    }

    /// How long the answer may take to begin, connecting and TLS included, and how long it may then
    /// pause. Default: 30 s. The receiver's handler time-out bounds the whole.
    pub fn stall_timeout(mut self, limit: Duration) -> Self {
        self.client.stall_timeout = limit;
        self
    }

    /// Replaces the file at `path` atomically and durably. After any failure an old file is intact.
    ///
    /// It also removes the temporary files that killed processes left in the same folder.
    pub async fn to_path<'a>(
        &self,
        what: impl Into<Downloadable<'a>>,
        path: impl AsRef<Path>,
    ) -> Result<(), FetchError> {
        let mut file = AtomicFile::create(path.as_ref()).await.map_err(FetchError::Write)?;
        self.to_writer(what, file.writer()).await?;
        file.commit().await.map_err(FetchError::Write)
    }

    /// Returns the content. A file that declares more than `cap` bytes is refused unfetched.
    pub async fn to_bytes<'a>(&self, what: impl Into<Downloadable<'a>>, cap: usize) -> Result<Vec<u8>, FetchError> {
        let what = what.into();
        let size = what.file.ok_or(FetchError::NoFile)?.size;
        if size > cap as u64 {
            return Err(FetchError::OverCap { size, cap });
        }
        let mut content = Vec::new();
        content.try_reserve_exact(size as usize).map_err(|error| FetchError::Write(error.into()))?;
        self.to_writer(what, &mut content).await?;
        Ok(content)
    }

    /// Streams the content, never more than the declared size, and flushes.
    ///
    /// The checksum is known only at the end: after an error, throw away what was written.
    pub async fn to_writer<'a>(
        &self,
        what: impl Into<Downloadable<'a>>,
        mut writer: impl AsyncWrite + Unpin,
    ) -> Result<(), FetchError> {
        let Downloadable { file, needs_credentials } = what.into();
        let file = file.ok_or(FetchError::NoFile)?;
        let uri = self.locate(file)?;
        let credentials =
            needs_credentials.then(|| self.credentials.as_ref().ok_or(FetchError::NoCredentials)).transpose()?;
        let mut body = self.client.get(uri, credentials).await?;

        let (expected, mut received, mut hasher) = (file.size, 0, Sha256::new());
        loop {
            let chunk = match self.client.next_chunk(&mut body).await {
                Ok(Some(chunk)) => chunk,
                Ok(None) | Err(FetchError::Network(_)) if received < expected => {
                    return Err(FetchError::TooShort { expected, received });
                }
                Ok(None) => break,
                Err(error) => return Err(error),
            };
            received += chunk.len() as u64;
            if received > expected {
                return Err(FetchError::TooLong { expected });
            }
            writer.write_all(&chunk).await.map_err(FetchError::Write)?;
            hasher.update(&chunk);
        }
        let received = Checksum(hasher.finalize().into());
        if received != file.sha256 {
            return Err(FetchError::WrongChecksum { expected: file.sha256, received });
        }
        writer.flush().await.map_err(FetchError::Write)
    }

    fn locate(&self, file: &File) -> Result<http::Uri, FetchError> {
        let link: Option<http::Uri> = file.url.expose().parse().ok();
        let rest = link
            .as_ref()
            .and_then(|link| self.public_base.iter().chain([&self.base]).find_map(|base| base.strip(link)));
        self.base.join(rest.ok_or_else(|| FetchError::ForeignLink(file.url.clone()))?)
    }
}
