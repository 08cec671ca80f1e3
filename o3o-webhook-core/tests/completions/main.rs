//! Completion tokens, on real files and a real Postgres. `.ci/postgres` starts one for the ignored tests.
#![allow(clippy::unwrap_used)]

mod postgres;
mod rig;
mod shared;
#[path = "../support/sql.rs"]
mod sql;

use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{HandlerError, MemoryStore, NoCompletion, Outcome, Receiver};

/// Makes a module that runs every shared scenario on one kind of database, in one mode.
macro_rules! scenarios {
    ($(#[$attribute:meta])? $module:ident: $database:ident, $mode:ident) => {
        scenarios!(@ [$(#[$attribute])?] $module, $database, $mode:
            a_commit_holds_however_the_call_ends
            a_commit_holds_when_its_process_never_comes_back
            a_rollback_marks_nothing
            a_token_works_once
            made_up_tokens_are_refused
            a_token_dies_however_its_call_ends
            a_token_dies_in_a_takeover
            ending_waits_for_a_transaction_that_has_the_token
            a_recovered_save_and_its_close_have_a_token_each
            no_rows_pile_up
        );
    };
    (@ $attributes:tt $module:ident, $database:ident, $mode:ident: $($name:ident)*) => {
        mod $module {
            $(scenarios!(@ $attributes $name, $database, $mode);)*
        }
    };
    (@ [$($attribute:tt)*] $name:ident, $database:ident, $mode:ident) => {
        #[tokio::test]
        $($attribute)*
        async fn $name() {
            use crate::rig::{Database, Mode, Rig};
            crate::shared::$name(Rig::new(Database::$database, Mode::$mode).await).await;
        }
    };
}

scenarios!(sqlite_inline: Sqlite, Inline);
scenarios!(sqlite_worker: Sqlite, Worker);
scenarios!(#[ignore = "needs Postgres"] postgres_inline: Postgres, Inline);
scenarios!(#[ignore = "needs Postgres"] postgres_worker: Postgres, Worker);
scenarios!(#[ignore = "needs Postgres and pgbouncer"] pgbouncer_worker: Pgbouncer, Worker);

#[tokio::test]
async fn there_is_no_token_outside_a_handler_or_from_the_memory_store() {
    let (receiver, save) = (Receiver::new(testing::secrets(), MemoryStore::new()), TestCallback::saved("k", 1));
    assert_eq!(save.delivery().completion(), Err(NoCompletion::NotInHandler));
    let outcome = receiver.handle(save.delivery(), async |it| Ok::<_, HandlerError>(it.completion())).await;
    assert!(matches!(outcome, Ok(Outcome::Handled(Err(NoCompletion::NoDatabase)))), "{outcome:?}");
}
