//! Any sequence of events, failures and worker runs keeps the promise.
#![no_main]

#[path = "../../o3o-webhook-core/tests/receiver/promise.rs"]
mod promise;

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    // Longer scripts could outlast the 30 minutes in which a key has one life.
    runtime.expect("a runtime").block_on(promise::check(&script[..script.len().min(600)]));
});
