//! Delivers callbacks on O3O's retry schedule, with the faults of a real network.

use std::collections::BTreeSet;
use std::time::Duration;

use http::StatusCode;
use serde_json::json;

use super::StandIn;
use crate::base::clock;
use crate::testing::TestCallback;

/// Seconds from the first attempt to the second, and from the second to the third.
const PAUSES: [u64; 2] = [10, 60];
/// Seconds between the callbacks of a session, and the most by which one is held up.
const SPACING: u64 = 5;
const LONGEST_DELAY: u64 = 45;

/// The chances of each mishap, from 0 to 1. The same seed and answers give the same run.
#[derive(Debug, Clone, Copy, Default)]
pub struct Faults {
    /// Seeds the draws.
    pub seed: u64,
    /// That an answer is lost, so that O3O sends the callback again.
    pub duplicates: f64,
    /// That a callback is held up until later ones have gone.
    pub reordering: f64,
    /// That an attempt never arrives. All three may be lost.
    pub loss: f64,
    /// That a retry has a new `timestamp` in its body. O3O does not say whether it does.
    pub restamping: f64,
}

impl Faults {
    /// Every callback arrives, in order.
    pub fn none() -> Self {
        Self::default()
    }

    /// Plenty of each mishap.
    pub fn unruly(seed: u64) -> Self {
        Self { seed, duplicates: 0.3, reordering: 0.4, loss: 0.15, restamping: 0.5 }
    }
}

/// One try at delivering a callback.
#[derive(Debug)]
#[non_exhaustive]
pub struct Attempt {
    /// The callback's index in the slice that was delivered.
    pub callback: usize,
    /// When it was made, in O3O's time since the start.
    pub at: Duration,
    /// The receiver's answer, or `None` if the attempt was lost on purpose.
    pub answer: Option<Result<StatusCode, crate::client::FetchError>>,
}

impl Attempt {
    /// Whether the receiver answered 2xx.
    pub fn is_accepted(&self) -> bool {
        matches!(&self.answer, Some(Ok(status)) if status.is_success())
    }
}

impl StandIn {
    /// Sends each callback to `url` until it gets a 2xx, three times at most, and reports every attempt.
    ///
    /// Attempts are made one at a time, which keeps a run repeatable.
    pub async fn deliver(&self, url: &str, callbacks: &[TestCallback], faults: Faults) -> Vec<Attempt> {
        let mut random = fastrand::Rng::with_seed(faults.seed);
        let mut agenda = BTreeSet::new();
        for index in 0..callbacks.len() {
            let delay = if random.f64() < faults.reordering { random.u64(SPACING + 1..=LONGEST_DELAY) } else { 0 };
            agenda.insert((index as u64 * SPACING + delay, index, 0));
        }
        let mut attempts = Vec::<Attempt>::new();
        while let Some((second, index, earlier)) = agenda.pop_first() {
            let (at, mut callback) = (Duration::from_secs(second), callbacks[index].clone());
            if let Some(first) = callback.json["timestamp"].as_str().and_then(|text| text.parse().ok())
                && earlier > 0
                && random.f64() < faults.restamping
            {
                callback =
                    callback.happened_at(clock::after(first, Duration::from_secs(PAUSES[..earlier].iter().sum())));
            }
            tokio::time::sleep(attempts.last().map_or(Duration::ZERO, |last| at - last.at) / self.time_scale).await;
            let (is_lost, answer_is_lost) = (random.f64() < faults.loss, random.f64() < faults.duplicates);
            let answer = if is_lost { None } else { Some(callback.post(url).await.map(|(status, _)| status)) };
            let attempt = Attempt { callback: index, at, answer };
            let state = match PAUSES.get(earlier) {
                _ if attempt.is_accepted() && !answer_is_lost => "delivered",
                None => "failed",
                Some(pause) => {
                    agenda.insert((second + pause, index, earlier + 1));
                    "pending"
                }
            };
            if let Some(id) = callback.json["job"]["id"].as_str()
                && let Some(job) = self.world.lock().jobs.get_mut(id)
            {
                job["callback"] = json!({ "status": state, "attempts": earlier + 1 });
            }
            attempts.push(attempt);
        }
        attempts
    }
}
