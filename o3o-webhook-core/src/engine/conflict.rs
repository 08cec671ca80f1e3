//! A save that must not become the content of its document.

use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::handler_error::HandlerError;
use crate::event::completion::{Completion, NoCompletion};
use crate::event::delivery::Delivery;
use crate::event::{Event, Saved};

/// A save from a session that is out of date: the content has been replaced since, or the document has
/// been opened under a newer key. It is somebody's work, so keep it beside the document and tell them.
///
/// Only the handler given to [`on_conflict`](crate::ReceiverBuilder::on_conflict) gets one.
#[derive(Debug, Clone)]
pub struct Conflict(Delivery);

impl Conflict {
    /// The id that the document was opened with.
    pub fn document_id(&self) -> &str {
        self.0.document_id().unwrap_or_default()
    }

    /// As [`Delivery::tenant`].
    pub fn tenant(&self) -> Option<&str> {
        self.0.tenant()
    }

    /// The save, with its file.
    pub fn save(&self) -> &Saved {
        match self.0.event() {
            Event::Saved(saved) => saved,
            _ => unreachable!("only a save is made a conflict"),
        }
    }

    /// As [`Delivery::completion`].
    pub fn completion(&self) -> Result<Completion, NoCompletion> {
        self.0.completion()
    }

    /// Reads the body as [`Delivery::json`] does.
    pub fn json<'a, T: serde::Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        self.0.json()
    }
}

type Handling = BoxFuture<'static, Result<(), HandlerError>>;

#[derive(Clone)]
pub(crate) struct ConflictHandler(Arc<dyn Fn(Conflict) -> Handling + Send + Sync>);

impl ConflictHandler {
    pub(crate) fn new<F>(handler: impl FnOnce(Conflict) -> F + Clone + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        Self(Arc::new(move |conflict| Box::pin(handler.clone()(conflict))))
    }

    pub(super) fn call(&self, save: Delivery) -> Handling {
        self.0(Conflict(save))
    }
}

impl fmt::Debug for ConflictHandler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ConflictHandler")
    }
}
