//! Settings are checked at start.

use std::time::Duration;

use o3o_webhook_core::{Code, ConfigError, MemoryStore, Receiver, ReceiverBuilder, testing};

use crate::rig::*;

#[test]
fn each_impossible_setting_is_named() {
    let new = || Receiver::builder(testing::secrets(), MemoryStore::new());
    let cases: [(ReceiverBuilder, &str); 11] = [
        (new().max_body(0), "max_body"),
        (new().max_in_flight(0), "max_in_flight"),
        (new().body_timeout(Duration::ZERO), "body_timeout"),
        (new().handler_timeout(Duration::ZERO), "handler_timeout"),
        (new().first_retry(Duration::ZERO), "first_retry"),
        (new().tolerance(Duration::ZERO), "tolerance"),
        (new().lease(Duration::ZERO), "lease"),
        (new().lease(seconds(11)), "lease"),
        (new().key_reuse_window(Some(seconds(119))), "key_reuse_window"),
        (new().retention(seconds(1799)), "retention"),
        (new().key_reuse_window(None).retention(seconds(599)), "retention"),
    ];
    for (builder, name) in cases {
        assert!(matches!(builder.build(), Err(ConfigError::Invalid { setting, .. }) if setting == name), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_largest_durations_mean_no_limit() {
    let rig = Rig::with(|builder| {
        let forever = Duration::MAX;
        builder
            .handler_timeout(forever)
            .first_retry(forever)
            .retry_for(forever)
            .retention(forever)
            .key_reuse_window(Some(forever))
    });
    rig.fail(&saved(1, 0)).await;
    assert_eq!(rig.send_slow(&saved(2, 0), seconds(1000)).await.await.unwrap(), HANDLED);
}

#[test]
fn only_a_503_has_retry_after() {
    for (code, retry_after) in
        [(Code::StoreUnavailable, Some("10")), (Code::Overloaded, Some("10")), (Code::HandlerFailed, None)]
    {
        let response = code.response();
        assert_eq!(response.headers().get("retry-after").map(|value| value.to_str().unwrap()), retry_after);
        assert_eq!(serde_json::from_str::<serde_json::Value>(response.body()).unwrap()["error"]["code"], code.as_str());
    }
}
