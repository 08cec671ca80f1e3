//! Verification allocates nothing. This is a program of its own, because it replaces the allocator.

use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{Timestamp, Verifier};

#[test]
fn verifying_allocates_nothing() {
    let (callback, verifier) = (TestCallback::saved("k", 1), Verifier::new(testing::secrets()));
    let (request, body) = (callback.request("/"), callback.body());
    let verify = || verifier.verify(request.headers(), &body, Timestamp::now());
    assert_eq!(allocation_counter::measure(|| assert!(verify().is_ok())).count_total, 0);
    assert!(allocation_counter::measure(|| assert!(verify().and_then(|it| it.parse()).is_ok())).count_total > 0);
}
