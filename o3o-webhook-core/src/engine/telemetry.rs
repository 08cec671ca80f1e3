//! What the receiver says about events, in logs and metrics.
//!
//! Users' text goes into fields, which subscribers quote and escape, and never into a message.

use std::time::Duration;

use crate::base::error_text::truncate_field;
use crate::event::delivery::Delivery;
use crate::order::snapshot::Notice;
use crate::order::summary::EventSummary;
use crate::verify::refusal::Code;

/// The fields that identify an event. Each line repeats them, because a filter may have dropped the span.
#[derive(Default)]
struct EventFields<'a> {
    name: Option<&'a str>,
    subject: Option<&'a str>,
    tenant: Option<&'a str>,
    version: Option<u64>,
}

impl<'a> From<&'a Delivery> for EventFields<'a> {
    fn from(delivery: &'a Delivery) -> Self {
        let (event, tenant) = (delivery.event(), delivery.tenant());
        Self {
            name: Some(event.name()),
            subject: event.subject(),
            tenant,
            version: event.document().map(|it| it.version),
        }
    }
}

impl<'a> From<&'a EventSummary> for EventFields<'a> {
    fn from(EventSummary { name, key, tenant, document, .. }: &'a EventSummary) -> Self {
        Self {
            name: Some(name),
            subject: key.as_deref(),
            tenant: tenant.as_deref(),
            version: document.map(|it| it.version),
        }
    }
}

macro_rules! log_event {
    ($level:ident, $event:expr, $($rest:tt)*) => {{
        let fields = EventFields::from($event);
        tracing::$level!(
            event = fields.name.map(truncate_field),
            subject = fields.subject.map(truncate_field),
            tenant = fields.tenant.map(truncate_field),
            version = fields.version,
            $($rest)*
        )
    }};
}

pub(super) fn create_span(delivery: &Delivery) -> tracing::Span {
    let event = delivery.event();
    tracing::info_span!(
        "o3o",
        event = event.name(),
        subject = event.subject().map(truncate_field),
        tenant = delivery.tenant().map(truncate_field),
        delivery = delivery.id()
    )
}

pub(super) fn emit_recorded(delivery: &Delivery) {
    let outcome = "recorded";
    log_event!(info, delivery, outcome, reason = "it is in the inbox, for a worker", "{outcome}");
    count_event(delivery.event().name(), outcome);
}

pub(super) fn emit_notice(event: &EventSummary, notice: Notice) {
    let outcome = match notice {
        Notice::Outcome(outcome) => outcome,
        Notice::Failed { .. } => "failed",
        Notice::DeadLetter { .. } => "dead",
        Notice::Interrupted { .. } | Notice::Cancelled { .. } => "interrupted",
        Notice::VersionRestarted => {
            return log_event!(
                warn,
                event,
                "key reuse, or a restart of O3O: the version fell back, so a new epoch starts"
            );
        }
    };
    match notice {
        Notice::Failed { attempts, cause } => {
            log_event!(warn, event, attempts, cause, outcome, "the handler failed, and the event stays in the inbox");
        }
        Notice::DeadLetter { attempts, cause } => {
            log_event!(
                error,
                event,
                attempts,
                cause,
                outcome,
                "the event is a dead letter until an operator retries or discards it"
            );
        }
        Notice::Interrupted { crash_count } => {
            let crashes = crash_count.saturating_sub(1);
            log_event!(warn, event, crashes, outcome, "the event was running when its process died or lost its lease");
        }
        Notice::Cancelled { cause } => {
            log_event!(warn, event, cause, outcome, "the handler was cancelled, and the event stays in the inbox");
        }
        _ => log_event!(info, event, outcome, reason = get_reason(outcome), "{outcome}"),
    }
    count_event(&event.name, outcome);
}

fn get_reason(outcome: &str) -> Option<&'static str> {
    Some(match outcome {
        "handled" => "the handler succeeded",
        "recovered" => "the save never came, so the handler was given one made from its closed",
        "conflict" => "its session is out of date, so it went to the handler for conflicts",
        "duplicate" => "it had been handled already",
        "stale" => "a newer event of its document had been handled already",
        _ => return None,
    })
}

pub(super) fn log_slow_handler(delivery: &Delivery, elapsed: Duration) {
    log_event!(warn, delivery, "the handler has been running for {elapsed:?}, and blocks its document");
}

pub(super) fn log_awaited_handler(delivery: &Delivery) {
    log_event!(warn, delivery, "shutdown is waiting for this event's handler");
}

/// `delivery` is `None` for a signed body that is unreadable.
pub(super) fn log_dropped_event(delivery: Option<&Delivery>, cause: &str) {
    let (fields, id) = (delivery.map(EventFields::from).unwrap_or_default(), delivery.map(Delivery::id));
    log_event!(
        error,
        fields,
        delivery = id,
        cause,
        "an event that got a 503 is dropped from memory, and now depends on O3O's retries"
    );
}

pub(super) use recorder::*;

#[cfg(not(feature = "metrics"))]
mod recorder {
    use super::{Code, Delivery};

    pub(crate) fn count_refusal(_: Code) {}

    pub(crate) fn count_event(_: &str, _: &'static str) {}

    pub(crate) fn start_handler_timer(_: &Delivery) -> impl Sized + use<> {}
}

#[cfg(feature = "metrics")]
mod recorder {
    use std::time::Instant;

    use jiff::Timestamp;
    use metrics::{Counter, Histogram, Unit, describe_counter, describe_gauge, describe_histogram};

    use super::{Code, Delivery};
    use crate::store::{Counts, Namespace};

    /// Labels that are literals cost no allocation. Unknown events share one, which bounds the number of series.
    macro_rules! by_event {
        ($event_name:expr, $kind:ident, $name:literal $($more:tt)*) => {
            match $event_name {
                "document.saved" => metrics::$kind!($name, "event" => "document.saved" $($more)*),
                "document.closed" => metrics::$kind!($name, "event" => "document.closed" $($more)*),
                "job.done" => metrics::$kind!($name, "event" => "job.done" $($more)*),
                "job.failed" => metrics::$kind!($name, "event" => "job.failed" $($more)*),
                _ => metrics::$kind!($name, "event" => "unknown" $($more)*),
            }
        };
    }

    pub(crate) fn count_event(event_name: &str, outcome: &'static str) {
        let counter: Counter = match outcome {
            "recorded" => by_event!(event_name, counter, "o3o_webhook_events_total", "outcome" => "recorded"),
            "handled" => by_event!(event_name, counter, "o3o_webhook_events_total", "outcome" => "handled"),
            rare => by_event!(event_name, counter, "o3o_webhook_events_total", "outcome" => rare),
        };
        counter.increment(1);
    }

    pub(crate) fn count_refusal(code: Code) {
        metrics::counter!("o3o_webhook_refusals_total", "reason" => code.as_str()).increment(1);
    }

    pub(crate) struct Timer(Histogram, Instant);

    pub(crate) fn start_handler_timer(delivery: &Delivery) -> Timer {
        Timer(by_event!(delivery.event().name(), histogram, "o3o_webhook_handler_seconds"), Instant::now())
    }

    impl Drop for Timer {
        fn drop(&mut self) {
            self.0.record(self.1.elapsed());
        }
    }

    fn describe_metrics() {
        describe_counter!("o3o_webhook_events_total", "What became of authentic events.");
        describe_counter!("o3o_webhook_refusals_total", "Requests that were refused, and failures of the store.");
        describe_histogram!("o3o_webhook_handler_seconds", Unit::Seconds, "How long handler calls took.");
        describe_gauge!("o3o_webhook_inbox_depth", "Inbox entries that are waiting or retrying.");
        describe_gauge!("o3o_webhook_inbox_oldest_seconds", Unit::Seconds, "The age of the oldest live entry.");
        describe_gauge!("o3o_webhook_dead_letters", "Inbox entries that wait for an operator.");
    }

    pub(crate) fn set_inbox_gauges(namespace: &Namespace, counts: Counts, now: Timestamp) {
        // Each time, because the recorder may be installed after the receiver is made.
        describe_metrics();
        // Not `namespace`, which Kubernetes gives to every target.
        let namespace = [("o3o_namespace", namespace.names().0)];
        let age = counts.oldest.map_or(0.0, |oldest| now.duration_since(oldest).as_secs_f64().max(0.0));
        metrics::gauge!("o3o_webhook_inbox_depth", &namespace).set((counts.ready + counts.retrying) as f64);
        metrics::gauge!("o3o_webhook_inbox_oldest_seconds", &namespace).set(age);
        metrics::gauge!("o3o_webhook_dead_letters", &namespace).set(counts.dead as f64);
    }
}
