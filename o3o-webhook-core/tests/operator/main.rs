//! What an operator uses: selections, the readiness check and the log.
#![allow(clippy::unwrap_used)]

mod logs;
mod readiness;
mod selections;

use o3o_webhook_core::store::Store;
use o3o_webhook_core::{Receiver, testing};

/// In a namespace of its own.
fn receiver(store: impl Store) -> Receiver {
    Receiver::builder(testing::secrets(), store).namespace(&fastrand::u64(..).to_string()).build().unwrap()
}

fn postgres() -> String {
    std::env::var("O3O_TEST_POSTGRES").expect("run this under .ci/postgres")
}
