//! What goes into DocBuilder's `Authorization` header.

use std::{fmt, io};

use http::HeaderValue;
use jiff::Timestamp;

use super::DocBuilderTokens;
use crate::base::config_error::{ConfigError, require};
use crate::verify::secrets;

/// One of the keys in O3O's `O3O_DOCBUILDER_API_KEYS`. Formatting hides it.
#[derive(Clone)]
pub struct ApiKey(String);

impl ApiKey {
    /// Checks a key against O3O's pattern. White space around it is dropped, as no key has any.
    pub fn new(key: &str) -> Result<Self, ConfigError> {
        let (key, name) = (key.trim(), "the DocBuilder API key");
        secrets::check(key.as_bytes(), name)?;
        require(secrets::inside_quotes(key.as_bytes()).is_none(), name, "is inside quotes: remove them")?;
        require(!key.contains([':', ',']), name, "must be one bare key, not O3O's `name:key` list")?;
        let fits = (24..=128).contains(&key.len())
            && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        require(fits, name, "must be 24 to 128 characters from A-Z, a-z, 0-9, _ and -")?;
        Ok(Self(key.to_owned()))
    }

    /// A new key: `o3o_` and 192 bits from the operating system, in hex.
    pub fn generate() -> io::Result<Self> {
        let mut random = [0; 24];
        getrandom::fill(&mut random).map_err(io::Error::other)?;
        Ok(Self(format!("o3o_{}", const_hex::encode(random))))
    }

    /// The key's text, to configure and not to log.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ApiKey(..)")
    }
}

/// Either way of authenticating to DocBuilder. Both convert into it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Credentials {
    /// A fixed key.
    ApiKey(ApiKey),
    /// A new token for each request.
    Tokens(Box<DocBuilderTokens>),
}

impl Credentials {
    /// The `Authorization` value for a request made at `now`, also for your own calls to DocBuilder.
    pub fn authorization(&self, now: Timestamp) -> HeaderValue {
        let bearer = match self {
            Self::ApiKey(key) => format!("Bearer {}", key.expose()),
            Self::Tokens(tokens) => format!("Bearer {}", tokens.sign(now).expose()),
        };
        let mut value = HeaderValue::try_from(bearer).expect("keys and tokens are visible ASCII");
        value.set_sensitive(true);
        value
    }
}

impl From<ApiKey> for Credentials {
    fn from(key: ApiKey) -> Self {
        Self::ApiKey(key)
    }
}

impl From<DocBuilderTokens> for Credentials {
    fn from(tokens: DocBuilderTokens) -> Self {
        Self::Tokens(Box::new(tokens))
    }
}
