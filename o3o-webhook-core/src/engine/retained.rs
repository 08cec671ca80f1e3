//! The handlers of inline requests that have ended, retained to retry what those left in the inbox.
//!
//! Each holds its request's head. An entry's *original* is that of its own request, and a *fallback* that of the
//! latest new request on the same route.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::Instant;

use super::handler_error::HandlerError;
use super::invocation::{Invocation, InvocationResult};
use crate::event::delivery::Delivery;
use crate::order::entry::DecodedEntry;
use crate::order::outcome::InvocationOutcome;
use crate::order::plan::HandlerKind;
use crate::store::{Fingerprint, Route, Subject};

/// About 10,000 heads of the usual size. An entry beyond it is retried with a fallback.
const MAX_ORIGINAL_BYTES: usize = 48 << 20;
const MAX_FALLBACK_BYTES: usize = 16 << 20;
/// What a handler is charged for its task, its channel and the framework's types, in addition to the head's text.
const HANDLER_OVERHEAD: usize = 4 << 10;
/// A route's fallback is replaced at most this often, as each costs a task.
const FALLBACK_REFRESH_INTERVAL: Duration = Duration::from_secs(1);

/// Boxed, because a channel allocates room for many messages at once.
type Message = Box<(Invocation, oneshot::Sender<InvocationOutcome>)>;
pub(crate) type MessageReceiver = mpsc::UnboundedReceiver<Message>;

/// A handler that lives in a task of its own, since one that is not `Send` cannot leave its thread. The task
/// ends with the last clone.
#[derive(Clone)]
pub(crate) struct RetainedHandler {
    sender: mpsc::UnboundedSender<Message>,
    bytes: usize,
}

impl RetainedHandler {
    /// The caller spawns [`serve_invocations`] on the second value.
    pub(crate) fn new(head_bytes: usize) -> (Self, MessageReceiver) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self { sender, bytes: head_bytes + HANDLER_OVERHEAD }, receiver)
    }

    async fn send_invocation(self, invocation: Invocation) -> Option<InvocationOutcome> {
        let (reply, outcome) = oneshot::channel();
        self.sender.send(Box::new((invocation, reply))).ok()?;
        outcome.await.ok()
    }
}

pub(crate) async fn serve_invocations<H, F, T, E>(handler: Arc<Mutex<H>>, mut messages: MessageReceiver)
where
    H: FnMut(Delivery) -> F,
    F: Future<Output = Result<T, E>>,
    E: AsRef<HandlerError>,
{
    let respond = |message: Message| {
        let (handler, (invocation, mut reply)) = (handler.clone(), *message);
        // Boxed, as the set below allocates one element in advance.
        Box::pin(async move {
            let outcome = tokio::select! {
                biased;
                () = reply.closed() => return,
                result = invocation.run_handler(move |delivery| handler.lock()(delivery)) => result.to_outcome(),
            };
            let _ = reply.send(outcome);
        })
    };
    let mut running = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(()) = running.next() => {}
            message = messages.recv() => match message {
                Some(message) => running.push(respond(message)),
                None => return,
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct RetainedHandlers {
    tables: Mutex<Tables>,
    /// Notified when there is a handler for a new route.
    pub(super) route_added: Notify,
}

type OriginalKey = (Subject, Fingerprint, Route);

#[derive(Default)]
struct Tables {
    originals: BTreeMap<OriginalKey, RetainedHandler>,
    original_bytes: usize,
    /// The number of originals on each route.
    original_counts: BTreeMap<Route, usize>,
    fallbacks: BTreeMap<Route, (RetainedHandler, Instant)>,
    fallback_bytes: usize,
    /// The keys of `fallbacks`, oldest first.
    fallback_routes: VecDeque<Route>,
}

fn get_key_range(subject: &Subject, fingerprint: Fingerprint) -> RangeInclusive<OriginalKey> {
    (subject.clone(), fingerprint, Route::MIN)..=(subject.clone(), fingerprint, Route::MAX)
}

impl RetainedHandlers {
    /// The first handler for an entry and route stays, unless its thread has stopped.
    pub(crate) fn retain_original(&self, key: OriginalKey, create_handler: impl FnOnce() -> RetainedHandler) {
        let tables = &mut *self.tables.lock();
        if tables.originals.get(&key).map_or(tables.original_bytes < MAX_ORIGINAL_BYTES, |old| old.sender.is_closed()) {
            let (handler, route) = (create_handler(), key.2);
            tables.original_bytes += handler.bytes;
            match tables.originals.insert(key, handler) {
                Some(old) => tables.original_bytes -= old.bytes,
                None => *tables.original_counts.entry(route).or_default() += 1,
            }
            self.route_added.notify_one();
        }
    }

    /// Returns whether the route had no fallback before.
    pub(crate) fn retain_fallback(&self, route: Route, create_handler: impl FnOnce() -> RetainedHandler) -> bool {
        let tables = &mut *self.tables.lock();
        let is_current = |(old, at): &(RetainedHandler, Instant)| {
            at.elapsed() < FALLBACK_REFRESH_INTERVAL && !old.sender.is_closed()
        };
        if tables.fallbacks.get(&route).is_some_and(is_current) {
            return false;
        }
        let handler = create_handler();
        tables.fallback_bytes += handler.bytes;
        let old = tables.fallbacks.insert(route, (handler, Instant::now()));
        match &old {
            Some((old, _)) => tables.fallback_bytes -= old.bytes,
            None => tables.fallback_routes.push_back(route),
        }
        while tables.fallback_bytes > MAX_FALLBACK_BYTES
            && let Some(oldest) = tables.fallback_routes.pop_front()
        {
            tables.fallback_bytes -= tables.fallbacks.remove(&oldest).map_or(0, |(handler, _)| handler.bytes);
        }
        self.route_added.notify_one();
        old.is_none()
    }

    fn find_handler(&self, subject: &Subject, entry: &DecodedEntry) -> Option<(HandlerKind, RetainedHandler)> {
        let (route, tables) = (entry.route?, self.tables.lock());
        let original =
            tables.originals.get(&(subject.clone(), entry.fingerprint, route)).map(|it| (HandlerKind::Original, it));
        let fallback = tables.fallbacks.get(&route).map(|(handler, _)| (HandlerKind::Fallback, handler));
        original.into_iter().chain(fallback).find(|(_, it)| !it.sender.is_closed()).map(|(kind, it)| (kind, it.clone()))
    }

    pub(crate) fn find_kind(&self, subject: &Subject, entry: &DecodedEntry) -> Option<HandlerKind> {
        self.find_handler(subject, entry).map(|(kind, _)| kind)
    }

    /// A handler that has gone since it was found counts as cancelled.
    pub(crate) async fn invoke_handler(&self, entry: &DecodedEntry, invocation: Invocation) -> InvocationOutcome {
        let outcome =
            async { self.find_handler(&invocation.lease.subject, entry)?.1.send_invocation(invocation).await };
        outcome.await.unwrap_or_else(|| InvocationResult::<(), HandlerError>::Shutdown.to_outcome())
    }

    /// Returns the routes that have a handler, sorted.
    pub(super) fn list_routes(&self) -> Vec<Route> {
        let tables = self.tables.lock();
        let mut routes: Vec<_> = tables.original_counts.keys().chain(tables.fallbacks.keys()).copied().collect();
        routes.sort();
        routes
    }

    pub(super) fn list_originals(&self) -> Vec<OriginalKey> {
        self.tables.lock().originals.keys().cloned().collect()
    }

    pub(super) fn remove_originals(&self, subject: &Subject, fingerprints: impl IntoIterator<Item = Fingerprint>) {
        let Tables { originals, original_bytes, original_counts, .. } = &mut *self.tables.lock();
        for fingerprint in fingerprints {
            if originals.is_empty() {
                return;
            }
            for ((.., route), handler) in originals.extract_if(get_key_range(subject, fingerprint), |_, _| true) {
                *original_bytes -= handler.bytes;
                let count = original_counts.remove(&route).filter(|&count| count > 1);
                original_counts.extend(count.map(|count| (route, count - 1)));
            }
        }
    }

    /// Handlers often hold the receiver, which would otherwise never be dropped.
    pub(crate) fn clear(&self) {
        *self.tables.lock() = Tables::default();
    }
}
