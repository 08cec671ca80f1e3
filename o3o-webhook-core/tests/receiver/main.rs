//! The core through its public API, on the memory store and in virtual time.
#![allow(clippy::unwrap_used)]

mod bodies;
mod commands;
mod crashes;
mod dispatch;
mod documents;
mod events;
mod failures;
mod inline;
mod leases;
#[path = "../support/operations.rs"]
mod operations;
mod order;
mod outages;
mod promise;
mod recovery;
mod request_heads;
mod retry_cycles;
mod rig;
mod settings;
mod shutdown;
mod tenants;
mod verify;
mod worker;

#[tokio::test(start_paused = true)]
async fn shuffled_repeated_and_failing_deliveries_keep_the_promise() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let script: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(150).collect();
        let run = tokio::spawn(async move { promise::check(&script).await });
        assert!(run.await.is_ok(), "seed {seed}");
    }
}
