//! The command-line tool for developers and operators of an O3O callback receiver.

mod entries;
mod inbox;
mod selection;
mod send;
mod status;
mod store_options;
mod terminal;
mod token;
mod verify;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use o3o_webhook_core::HandlerError;
use o3o_webhook_core::auth::ApiKey;

use terminal::say;

/// `HandlerError` prints a chain of causes with no signed link in it, which is what a tool needs too.
type Result<T = ()> = std::result::Result<T, HandlerError>;

/// Sends, checks and inspects O3O Office callbacks and tokens.
///
/// Secrets come from the environment, under the names that the O3O server uses:
/// O3O_EMBED_CALLBACK_SECRET, O3O_DOCBUILDER_CALLBACK_SECRET, O3O_EMBED_JWT_SECRET and
/// O3O_DOCBUILDER_JWT_SECRET.
#[derive(Parser)]
#[command(name = "o3o-webhook", version)]
struct Tool {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Send one signed callback, and fail unless the answer is 2xx
    Send(send::Send),
    /// Play an unruly editing session at a receiver: repeats, swaps, losses and a forgery
    Simulate(send::Simulate),
    /// Say whether a captured HTTP request is a valid callback, and if not, why
    Verify(verify::Verify),
    /// Look at what is stuck, and retry or discard it
    Inbox(inbox::InboxCommand),
    /// Say where a document stands: its version, whether it is closed, and what is waiting or dead
    Status(status::StatusCommand),
    /// Sign or check a token
    #[command(subcommand)]
    Token(token::TokenCommand),
    /// Print a new DocBuilder API key, which also makes a good secret
    Keygen,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Tool::parse().command).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", terminal::plain(&error.to_string()));
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> Result {
    match command {
        Command::Send(send) => send.run().await,
        Command::Simulate(simulate) => simulate.run().await,
        Command::Verify(verify) => verify.run(),
        Command::Inbox(inbox) => inbox.run().await,
        Command::Status(status) => status.run().await,
        Command::Token(token) => token.run(),
        Command::Keygen => say(ApiKey::generate()?.expose()),
    }
}
