//! The application behind the relay, and the traffic in front of it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::{Json, Router, extract::State, routing::post};
use o3o_webhook_core::testing::TestCallback;
use serde_json::Value;
use tokio::task::JoinSet;

/// A version, and whether it is the `closed` of that version.
pub type Step = (u64, bool);
type Steps = Mutex<BTreeMap<String, Vec<Step>>>;

#[derive(Default)]
pub struct Application {
    handled: Steps,
    accepted: Steps,
    /// Where traffic goes. It changes as relays come and go.
    pub targets: Mutex<Vec<String>>,
    pub stop: AtomicBool,
}

impl Application {
    /// Returns it with the URL to forward to. A save's `millis` is how long it takes to answer.
    pub async fn start() -> (Arc<Self>, String) {
        async fn record(State(app): State<Arc<Application>>, Json(body): Json<Value>) {
            let key = body["key"].as_str().unwrap().to_owned();
            app.handled
                .lock()
                .unwrap()
                .entry(key)
                .or_default()
                .push((body["version"].as_u64().unwrap(), body["status"] == "closed"));
            tokio::time::sleep(Duration::from_millis(body["millis"].as_u64().unwrap_or(0))).await;
        }
        let (app, listener) = (Arc::<Self>::default(), tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
        let url = format!("http://{}/", listener.local_addr().unwrap());
        tokio::spawn(
            axum::serve(listener, Router::new().route("/", post(record)).with_state(app.clone())).into_future(),
        );
        (app, url)
    }

    /// The versions that the handler has started on.
    pub fn handled(&self, key: &str) -> Vec<u64> {
        self.steps(key).into_iter().map(|(version, _)| version).collect()
    }

    fn steps(&self, key: &str) -> Vec<Step> {
        self.handled.lock().unwrap().get(key).cloned().unwrap_or_default()
    }

    pub fn accepted(&self) -> usize {
        self.accepted.lock().unwrap().values().map(Vec::len).sum()
    }

    /// Tries an event at random relays until one answers 2xx, for up to a minute.
    pub async fn deliver(&self, key: &str, step: Step, random: &mut fastrand::Rng) {
        let callback = if step.1 { TestCallback::closed(key, step.0) } else { TestCallback::saved(key, step.0) };
        for _ in 0..3000 {
            let url = random.choice(&*self.targets.lock().unwrap()).unwrap().clone();
            if (200..300).contains(&crate::post(&url, &callback).await) {
                return self.accepted.lock().unwrap().entry(key.to_owned()).or_default().push(step);
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        panic!("service did not resume");
    }

    /// Eight senders of short sessions, shuffled and with repeats, until `stop` is set.
    pub fn traffic(self: &Arc<Self>) -> JoinSet<()> {
        let sender = |seed| {
            let (app, mut random) = (self.clone(), fastrand::Rng::with_seed(seed));
            async move {
                for session in (0..5000).take_while(|_| !app.stop.load(SeqCst)) {
                    let mut steps = [1, 2, 2, 3, 4, 4].map(|version| (version, false)).to_vec();
                    steps.push((4, true));
                    random.shuffle(&mut steps);
                    for step in steps {
                        app.deliver(&format!("{seed}-{session}"), step, &mut random).await;
                    }
                }
            }
        };
        (0..8).map(sender).collect()
    }

    /// Every key ends at the newest event that was accepted, never stepped back, and closed after its save.
    pub fn assert_the_promise_was_kept(&self) {
        for (key, accepted) in &*self.accepted.lock().unwrap() {
            let handled = self.steps(key);
            assert_eq!(handled.last(), accepted.iter().max(), "{key}: {handled:?}");
            let has_its_save = |&(version, _): &Step| handled.contains(&(version, false));
            assert!(handled.is_sorted() && handled.iter().all(has_its_save), "{key}: {handled:?}");
        }
    }
}
