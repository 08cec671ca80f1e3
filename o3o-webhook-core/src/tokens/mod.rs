//! Tokens and API keys. The `auth` module exports them.

mod credentials;
mod embed_config;
mod jwt;
mod signers;

pub use credentials::{ApiKey, Credentials};
pub use embed_config::{DocumentConfig, EditorConfig, EmbedConfig, UserConfig};
pub use jwt::{Claims, Token, TokenError};
pub use signers::{DocBuilderTokens, EmbedTokens};
