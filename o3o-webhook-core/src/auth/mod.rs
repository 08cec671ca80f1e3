//! The credentials that an application presents to O3O.
//!
//! - [`EmbedTokens`] signs the [`EmbedConfig`] that opens an editor and asks for callbacks.
//! - An [`ApiKey`] or [`DocBuilderTokens`] makes the [`Credentials`] for DocBuilder.
//! - `DocBuilder`, with the `auth` feature, looks up a job whose callback did not come.

#[cfg(feature = "auth")]
mod jobs;

#[cfg(feature = "auth")]
pub use jobs::{CallbackState, DocBuilder, JobReport};

pub use crate::tokens::*;
