//! The store's operations as values, so that a test can generate, change, delay or fail them.
#![allow(dead_code, reason = "each test program uses its own part")]

use std::fmt::Debug;
use std::sync::Arc;

use o3o_webhook_core::Timestamp;
use o3o_webhook_core::store::*;

#[async_trait]
pub trait Middleware: Debug + Send + Sync + 'static {
    async fn handle_operation(self: Arc<Self>, operation: Operation) -> Result<Output, StoreError>;
}

/// A store whose operations go to a [`Middleware`]. It claims to support completions.
#[derive(Debug)]
pub struct Intercepted<M>(pub Arc<M>);

macro_rules! operations {
    ($($variant:ident = $method:ident($($parameter:ident: $type:ty),*) -> $output:ty;)*) => {
        #[derive(Debug, Clone)]
        pub enum Operation {
            $($variant($($type),*),)*
        }

        #[derive(Debug, Clone, PartialEq)]
        pub enum Output {
            $($variant($output),)*
        }

        impl Operation {
            pub async fn apply_to(self, store: &dyn Store) -> Result<Output, StoreError> {
                match self {
                    $(Self::$variant($($parameter),*) => store.$method($($parameter),*).await.map(Output::$variant),)*
                }
            }
        }

        #[async_trait]
        impl<M: Middleware> Store for Intercepted<M> {
            $(async fn $method(&self, $($parameter: $type),*) -> Result<$output, StoreError> {
                match self.0.clone().handle_operation(Operation::$variant($($parameter),*)).await? {
                    Output::$variant(output) => Ok(output),
                    other => panic!("{} returned {other:?}", stringify!($method)),
                }
            })*

            fn supports_completions(&self) -> bool {
                true
            }
        }
    };
}

operations! {
    InsertEntry = insert_entry(insertion: Insertion) -> ();
    AcquireLease = acquire_lease(request: LeaseRequest) -> Option<LeaseGrant>;
    RenewLease = renew_lease(subject: Subject, lease: Lease) -> bool;
    Commit = commit(commit: Commit) -> CommitResult;
    GetState = get_state(subject: Subject) -> Option<Bytes>;
    GetEntry = get_entry(subject: Subject, fingerprint: Fingerprint) -> Option<StoredEntry>;
    ListEntries = list_entries(subject: Subject, range: EntryRange, limit: PageLimit) -> Vec<StoredEntry>;
    ScanEntries = scan_entries(query: ScanQuery, limit: PageLimit) -> Vec<StoredEntry>;
    ListDue = list_due(query: DueQuery) -> Vec<DueSubject>;
    ListSubjects = list_subjects(start: Subject, limit: usize) -> Vec<Subject>;
    CountEntries = count_entries(namespace: Namespace, now: Timestamp) -> Counts;
    Prune = prune(namespace: Namespace, before: Timestamp) -> ();
}
