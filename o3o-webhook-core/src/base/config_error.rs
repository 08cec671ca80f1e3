//! Mistakes that are caught at start.

/// A secret or setting that cannot work. The text never contains a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// Neither sender has a secret.
    #[error("no callback secret is set: set O3O_EMBED_CALLBACK_SECRET, O3O_DOCBUILDER_CALLBACK_SECRET or both")]
    NoSecret,
    /// The named secret is missing or blank.
    #[error("{0} is unset or empty")]
    EmptySecret(String),
    /// The named secret still holds the placeholder from O3O's sample configuration.
    #[error("{0} still contains CHANGE_ME: use the value that the O3O server has")]
    PlaceholderSecret(String),
    /// A setting is out of range, or contradicts another.
    #[error("{setting} {rule}")]
    #[non_exhaustive]
    Invalid {
        /// The setting at fault.
        setting: &'static str,
        /// What it has to be.
        rule: &'static str,
    },
}

pub(crate) fn require(holds: bool, setting: &'static str, rule: &'static str) -> Result<(), ConfigError> {
    if holds { Ok(()) } else { Err(ConfigError::Invalid { setting, rule }) }
}
