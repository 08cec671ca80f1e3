//! Signs and checks the two kinds of token.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use super::{Claims, EmbedConfig, Token, TokenError, jwt};
use crate::base::config_error::{ConfigError, require};
use crate::verify::secrets::{self, Key};

const DOCBUILDER_VARIABLE: &str = "O3O_DOCBUILDER_JWT_SECRET";
const EMBED_VARIABLE: &str = "O3O_EMBED_JWT_SECRET";

/// Signs and checks tokens for DocBuilder. As [`Credentials`](super::Credentials) it signs a new one
/// for each request, so none is ever sent expired.
#[derive(Debug, Clone)]
pub struct DocBuilderTokens {
    key: Key,
    subject: Option<String>,
    lifetime: i64,
}

impl DocBuilderTokens {
    /// `secret` is O3O's `O3O_DOCBUILDER_JWT_SECRET`, of at least 32 characters.
    pub fn new(secret: impl AsRef<[u8]>) -> Result<Self, ConfigError> {
        let key = key(secret.as_ref(), DOCBUILDER_VARIABLE)?;
        let length = String::from_utf8_lossy(secret.as_ref()).chars().count();
        require(length >= 32, DOCBUILDER_VARIABLE, "must have at least 32 characters")?;
        Ok(Self { key, subject: None, lifetime: 15 * 60 })
    }

    /// Reads the secret from `O3O_DOCBUILDER_JWT_SECRET`.
    pub fn from_env() -> Result<Self, ConfigError> {
        Self::new(secrets::variable(DOCBUILDER_VARIABLE).unwrap_or_default())
    }

    /// The `sub` claim: the name under which O3O logs this application.
    pub fn subject(self, subject: impl Into<String>) -> Self {
        Self { subject: Some(subject.into()), ..self }
    }

    /// How long a token is valid, up to 24 hours. Default: 15 minutes. A leaked one works for as long.
    ///
    /// The last minute of the 24 hours is left out, so that a server whose clock is behind accepts the token.
    pub fn lifetime(self, lifetime: Duration) -> Result<Self, ConfigError> {
        Ok(Self { lifetime: whole_seconds(lifetime)?, ..self })
    }

    /// A token that is valid from `now`.
    pub fn sign(&self, now: Timestamp) -> Token {
        let claims = self.subject.iter().map(|subject| ("sub".to_owned(), subject.as_str().into())).collect();
        jwt::sign(&self.key, claims, now, self.lifetime)
    }

    /// Checks a token as O3O would at `now`. The 24 hours count from `now`.
    pub fn check(&self, token: &str, now: Timestamp) -> Result<Claims, TokenError> {
        let (claims, expires) = jwt::open(&self.key, token, now)?;
        jwt::check_lifetime(expires - now.as_second() as f64)?;
        Ok(claims)
    }
}

/// Signs and checks the tokens that open an editor.
///
/// ```
/// use o3o_webhook_core::Timestamp;
/// use o3o_webhook_core::auth::{EmbedConfig, EmbedTokens};
///
/// let config = EmbedConfig::new("report-7-r2", "https://app.example/files/7")
///     .title("Báo cáo.docx")
///     .file_type("docx")
///     .user("u-3", "Lan")
///     .callback_url("https://app.example/o3o/callback");
/// let token = EmbedTokens::new("the secret")?.sign(&config, Timestamp::now())?;
/// # Ok::<_, o3o_webhook_core::ConfigError>(())
/// ```
#[derive(Debug, Clone)]
pub struct EmbedTokens {
    key: Key,
    lifetime: i64,
}

impl EmbedTokens {
    /// `secret` is O3O's `O3O_EMBED_JWT_SECRET`.
    pub fn new(secret: impl AsRef<[u8]>) -> Result<Self, ConfigError> {
        Ok(Self { key: key(secret.as_ref(), EMBED_VARIABLE)?, lifetime: 10 * 60 })
    }

    /// Reads the secret from `O3O_EMBED_JWT_SECRET`.
    pub fn from_env() -> Result<Self, ConfigError> {
        Self::new(secrets::variable(EMBED_VARIABLE).unwrap_or_default())
    }

    /// How long a token is valid, up to 24 hours. Default: 10 minutes, as it only has to outlast the page load.
    ///
    /// The last minute of the 24 hours is left out, so that a server whose clock is behind accepts the token.
    pub fn lifetime(self, lifetime: Duration) -> Result<Self, ConfigError> {
        Ok(Self { lifetime: whole_seconds(lifetime)?, ..self })
    }

    /// A token that carries `config` and is valid from `now`. It fails on a misspelled option.
    pub fn sign(&self, config: &EmbedConfig, now: Timestamp) -> Result<Token, ConfigError> {
        Ok(jwt::sign(&self.key, config.claims()?, now, self.lifetime))
    }

    /// Checks a token as O3O would at `now`. The 24 hours count from `iat`, or without it from `now`.
    pub fn check(&self, token: &str, now: Timestamp) -> Result<Claims, TokenError> {
        let (claims, expires) = jwt::open(&self.key, token, now)?;
        let issued = jwt::seconds(&claims, "iat")?.unwrap_or(now.as_second() as f64);
        jwt::check_lifetime(expires - issued)?;
        match ["document", "editor"].into_iter().find(|&name| !claims.get(name).is_some_and(Value::is_object)) {
            Some(name) => Err(TokenError::Claim(name)),
            None => Ok(claims),
        }
    }
}

fn key(secret: &[u8], name: &'static str) -> Result<Key, ConfigError> {
    secrets::check(secret, name)?;
    // O3O would only say `invalid_token`, so this is the one place where the cause can be named.
    let has_line_end = secret.ends_with(b"\n") || secret.ends_with(b"\r");
    require(!has_line_end, name, "ends in a newline or carriage return: remove it, here and on the O3O server")?;
    secrets::warn_of_quotes(secret, name);
    Ok(Key::new(secret))
}

fn whole_seconds(lifetime: Duration) -> Result<i64, ConfigError> {
    let allowed = (1.0..=jwt::MAX_LIFETIME).contains(&lifetime.as_secs_f64());
    require(allowed, "a token's lifetime", "must be from 1 second to 24 hours")?;
    // A server whose clock is behind sees that much more time left, and allows no skew on the 24 hours.
    Ok(lifetime.as_secs_f64().min(jwt::MAX_LIFETIME - jwt::SKEW) as i64)
}
