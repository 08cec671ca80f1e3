//! `token`: signs and checks tokens.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Subcommand, ValueEnum};
use o3o_webhook_core::Timestamp;
use o3o_webhook_core::auth::{DocBuilderTokens, EmbedConfig, EmbedTokens};

use crate::Result;
use crate::terminal::{read_text, say};

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a token for DocBuilder
    Docbuilder {
        /// The name under which O3O logs the caller
        #[arg(long)]
        sub: Option<String>,
        /// How long it is valid [default: 900]
        #[arg(long, value_name = "SECONDS")]
        lifetime: Option<u64>,
    },
    /// Print a token that carries an editor config
    Embed {
        /// JSON with `document`, `editor` and, if you like, `ui`. `-` is standard input
        #[arg(value_name = "CONFIG.json")]
        config: PathBuf,
        /// How long it is valid [default: 600]
        #[arg(long, value_name = "SECONDS")]
        lifetime: Option<u64>,
    },
    /// Read a token from standard input, and fail if O3O would refuse it
    Check { kind: Kind },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Kind {
    Docbuilder,
    Embed,
}

impl TokenCommand {
    pub fn run(self) -> Result {
        match self {
            Self::Docbuilder { sub, lifetime } => {
                let tokens = sub.into_iter().fold(DocBuilderTokens::from_env()?, DocBuilderTokens::subject);
                let tokens =
                    lifetime.map(Duration::from_secs).into_iter().try_fold(tokens, DocBuilderTokens::lifetime)?;
                say(tokens.sign(Timestamp::now()).expose())
            }
            Self::Embed { config: path, lifetime } => {
                let tokens = lifetime
                    .map(Duration::from_secs)
                    .into_iter()
                    .try_fold(EmbedTokens::from_env()?, EmbedTokens::lifetime)?;
                let config: EmbedConfig = serde_json::from_str(&read_text(&path)?)
                    .map_err(|error| format!("{} is not an embed config in strict JSON: {error}", path.display()))?;
                say(tokens.sign(&config, Timestamp::now())?.expose())
            }
            Self::Check { kind } => {
                let input = read_text(Path::new("-"))?;
                let token = input.trim().trim_start_matches("Bearer ");
                let checked = match kind {
                    Kind::Docbuilder => DocBuilderTokens::from_env()?.check(token, Timestamp::now()),
                    Kind::Embed => EmbedTokens::from_env()?.check(token, Timestamp::now()),
                };
                checked.map_err(|error| format!("O3O would refuse this token: {error}"))?;
                say("valid")
            }
        }
    }
}
