//! Plays any bytes as a script of deliveries, and panics if the promise is broken.
//!
//! The property test and the `order` fuzz target share it. It knows the promise, not the rules.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use o3o_webhook_core::testing::{self, ManualClock, TestCallback};
use o3o_webhook_core::{
    Clock, Code, Counts, Delivery, Event, HandlerError, MemoryStore, Outcome, Receiver, Timestamp, Worker,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Saved,
    Closed,
}

/// The application: what it has been sent, and what its handler has finished.
#[derive(Default)]
struct App {
    /// Each bit, from the lowest, fails one handler call.
    failures: u8,
    newest_sent: BTreeMap<String, (u64, Step)>,
    newest_handled: BTreeMap<String, (u64, Step)>,
    jobs_sent: BTreeSet<String>,
    jobs_handled: BTreeSet<String>,
}

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<App>>);

fn position(event: &Event) -> Option<(String, (u64, Step))> {
    let step = if matches!(event, Event::Saved(_)) { Step::Saved } else { Step::Closed };
    event.document().map(|document| (document.key.clone(), (document.version, step)))
}

fn job(event: &Event) -> String {
    format!("{} {:?}", event.name(), event.subject())
}

impl Shared {
    fn app(&self) -> MutexGuard<'_, App> {
        // The receiver contains a handler's panic, so it surfaces here as poison.
        self.0.lock().expect("the handler found the promise broken")
    }

    async fn handle(self, delivery: Delivery) -> Result<(), HandlerError> {
        let (mut app, event) = (self.app(), delivery.event());
        let position = position(event);
        match &position {
            None => assert!(!app.jobs_handled.contains(&job(event)), "a job outcome came twice"),
            Some((key, now)) => {
                let before = app.newest_handled.get(key);
                assert!(before < Some(now), "{now:?} came after {before:?}");
                let is_saved = now.1 == Step::Saved || now.0 == 0 || before == Some(&(now.0, Step::Saved));
                assert!(is_saved, "{now:?} came before its save");
            }
        }
        let fails = app.failures & 1 == 1;
        app.failures >>= 1;
        match position {
            _ if fails => return Err("failing on purpose".into()),
            Some((key, now)) => drop(app.newest_handled.insert(key, now)),
            None => drop(app.jobs_handled.insert(job(event))),
        }
        Ok(())
    }

    async fn work(&self, receiver: &Receiver) {
        let shared = self.clone();
        Worker::new(receiver.clone(), |delivery| shared.handle(delivery)).run(testing::idle(receiver)).await;
    }

    /// Lets every retry succeed, checks that nothing was lost, and forgets the keys as the gate would.
    async fn end_life(&self, receiver: &Receiver, clock: &ManualClock) {
        self.app().failures = 0;
        // A failure that is under way must be dated before the jump.
        tokio::time::sleep(Duration::from_millis(1)).await;
        clock.advance(Duration::from_secs(2 * 3600));
        self.work(receiver).await;
        assert_eq!(receiver.inbox().count().await.ok(), Some(Counts::default()), "the inbox ends empty");
        let app = &mut *self.app();
        assert_eq!(std::mem::take(&mut app.newest_handled), std::mem::take(&mut app.newest_sent));
        assert_eq!(app.jobs_handled, app.jobs_sent);
    }
}

pub async fn check(script: &[u8]) {
    let Some((style, script)) = script.split_first() else { return };
    let clock = ManualClock::new(Timestamp::constant(1_800_000_000, 0));
    let builder = Receiver::builder(testing::secrets(), MemoryStore::new()).clock(clock.clone());
    let (receiver, shared, mut birth) = (builder.build().expect("valid settings"), Shared::default(), clock.now());

    for (index, &[action, what, how]) in script.as_chunks().0.iter().enumerate() {
        match action % 32 {
            0 => {
                shared.end_life(&receiver, &clock).await;
                birth = clock.now();
            }
            1..=3 => {
                clock.advance(Duration::from_secs(u64::from(what % 4)));
                shared.work(&receiver).await;
            }
            4..=8 => shared.app().failures = what,
            action => {
                // One O3O restamps its retries. Behind the other, a stranger replays under new ids.
                let (delay, replay) = if style % 2 == 0 { (how % 70, 0) } else { (0, index * usize::from(how % 2)) };
                let delivery =
                    event(what, birth, delay).delivery_id(format!("{birth}/{}/{replay}", what % 32)).delivery();
                deliver(&receiver, &shared, delivery, action % 2 == 0).await;
            }
        }
    }
    shared.end_life(&receiver, &clock).await;
}

/// One of 32 events: two keys with up to seven versions each, and two jobs' outcomes.
fn event(what: u8, birth: Timestamp, delay: u8) -> TestCallback {
    let (key, version) = (["a", "b"][usize::from(what & 1)], u64::from(what >> 2 & 7));
    let (callback, offset) = match (what & 2 == 0, version) {
        (true, 0) if key == "a" => return TestCallback::job_done("job"),
        (true, 0) => return TestCallback::job_failed("job"),
        (true, _) => (TestCallback::saved(key, version), 0),
        (false, _) => (TestCallback::closed(key, version), 30),
    };
    let sent = birth + Duration::from_secs(version * 40 + offset + u64::from(delay));
    callback.content(format!("{birth} {version}")).happened_at(sent)
}

async fn deliver(receiver: &Receiver, shared: &Shared, delivery: Delivery, inline: bool) {
    match position(delivery.event()) {
        Some((key, now)) => {
            shared.app().newest_sent.entry(key).and_modify(|old| *old = now.max(*old)).or_insert(now);
        }
        None => drop(shared.app().jobs_sent.insert(job(delivery.event()))),
    }
    if !inline {
        return receiver.enqueue(delivery).await.expect("the store has room");
    }
    let (handler, position) = (shared.clone(), position(delivery.event()));
    let outcome = match receiver.handle(delivery, move |event| handler.clone().handle(event)).await {
        Ok(outcome) => outcome,
        Err(refusal) => return assert_eq!(refusal.code(), Code::Deferred, "nothing panics"),
    };
    if let (Some((key, now)), Outcome::Handled(()) | Outcome::Duplicate | Outcome::Stale) = (position, outcome) {
        assert!(shared.app().newest_handled.get(&key) >= Some(&now), "2xx for {now:?}, which is not handled");
    }
}
