//! Reading requests that are not yet verified. Time is virtual.

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use o3o_webhook_core::testing::{GATE_SECRET, TestCallback};
use o3o_webhook_core::{Code, Secrets, Sender};
use tokio::time::sleep;

use crate::rig::*;

fn pieces(body: &[u8], size: usize) -> impl Stream<Item = Result<Bytes, ()>> + use<> {
    stream::iter(body.chunks(size).map(Bytes::copy_from_slice).map(Ok).collect::<Vec<_>>())
}

/// Sends the callback's headers, less `Content-Length`, with any body.
async fn receive(rig: &Rig, callback: &TestCallback, body: impl Stream<Item = Result<Bytes, ()>>) -> Result<(), Code> {
    let mut headers = callback.request("/").headers().clone();
    headers.remove("content-length");
    rig.receiver.receive(&headers, body).await.map(drop).map_err(|refusal| refusal.code())
}

fn padded(length: usize) -> TestCallback {
    saved(1, 0).field("title", "x".repeat(length - saved(1, 0).field("title", "").body().len()))
}

#[tokio::test(start_paused = true)]
async fn pieces_that_split_characters_verify() {
    let callback = saved(1, 0).field("title", "合同 Hợp đồng 🖊");
    assert_eq!(receive(&Rig::new(), &callback, pieces(&callback.body(), 1)).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn the_size_limit_holds_whether_declared_or_streamed() {
    let rig = Rig::new();
    for (length, expected) in [(1 << 20, Ok(())), ((1 << 20) + 1, Err(Code::BodyTooLarge))] {
        let callback = padded(length);
        assert_eq!(receive(&rig, &callback, pieces(&callback.body(), 4096)).await, expected);
        let body =
            pieces(&callback.body(), 4096).inspect(|_| assert!(expected.is_ok(), "read despite its declared size"));
        let declared = rig.receiver.receive(callback.request("/").headers(), body).await;
        assert_eq!(declared.map(drop).map_err(|refusal| refusal.code()), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn bad_headers_are_refused_unread_and_slow_or_broken_bodies_in_time() {
    let rig = Rig::new();
    assert_eq!(receive(&rig, &saved(1, 400), stream::pending()).await, Err(Code::TimestampOutOfRange));
    assert_eq!(receive(&rig, &saved(1, 0), stream::iter([Err(())])).await, Err(Code::BodyUnreadable));
    assert_eq!(rig.elapsed(), seconds(0));
    let drip = stream::repeat(()).then(async |()| {
        sleep(seconds(3)).await;
        Ok(Bytes::from(" "))
    });
    assert_eq!((receive(&rig, &saved(1, 0), drip).await, rig.elapsed()), (Err(Code::BodyTimeout), seconds(10)));
    assert_eq!(rig.store.calls.load(std::sync::atomic::Ordering::SeqCst), 0);
}

#[tokio::test(start_paused = true)]
async fn lingering_strangers_share_a_budget_and_shut_out_nobody() {
    let rig = Rig::with(|builder| builder.max_in_flight(1));
    for _round in 0..2 {
        let linger = |length: usize| {
            let (rig, body) = (rig.clone(), pieces(&vec![b' '; length], length).chain(stream::pending()));
            tokio::spawn(async move { receive(&rig, &saved(1, 0), body).await })
        };
        let small: Vec<_> = (0..50).map(|_| linger(16 << 10)).collect();
        let large: Vec<_> = (0..50).map(|_| linger(1 << 20)).collect();
        sleep(seconds(1)).await;
        let honest = padded(1 << 20);
        assert_eq!(receive(&rig, &honest, pieces(&honest.body(), 1 << 20)).await, Ok(()));
        assert_eq!(rig.receiver.enqueue(honest.delivery()).await, Ok(()));

        let ends = async |tasks| futures_util::future::try_join_all(tasks).await.unwrap();
        assert_eq!(ends(small).await, [Err(Code::BodyTimeout); 50]);
        assert_eq!(ends(large).await, [&[Err(Code::Overloaded); 19][..], &[Err(Code::BodyTimeout); 31]].concat());
    }
}

#[tokio::test(start_paused = true)]
async fn the_log_names_the_cause_and_cannot_be_flooded() {
    let rig = Rig::new();
    let swapped =
        saved(1, 0).signed_with(Secrets::new(Sender::Gate, o3o_webhook_core::testing::DOCBUILDER_SECRET).unwrap());
    let unsigned = saved(1, 0).signed_with(Secrets::new(Sender::DocBuilder, "x").unwrap());
    for callback in std::iter::repeat_n(&swapped, 500).chain([&unsigned]) {
        receive(&rig, callback, pieces(&callback.body(), 999)).await.unwrap_err();
    }
    let log = take_log();
    assert_eq!(
        (log.lines().count(), log.matches("WARN").count(), log.matches("other sender's secret").count()),
        (11, 11, 10)
    );
    assert!(
        log.contains("has no callback secret set") && !log.contains(GATE_SECRET) && !log.contains("unlogged"),
        "{log}"
    );
    sleep(seconds(10)).await;
    receive(&rig, &swapped, pieces(&swapped.body(), 999)).await.unwrap_err();
    assert!(take_log().contains("unlogged=490"));
}
