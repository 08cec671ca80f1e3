//! The verifier accepts exactly what a plain model accepts, and no change to what is signed.
//!
//! The input is a secret, a timestamp, a signature and a body, one a line.
#![no_main]

use hmac::{Hmac, KeyInit, Mac};
use o3o_webhook_core::{Headers, Secrets, Sender, Timestamp, Verifier};

const NOW: i64 = 1_800_000_000;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [secret, timestamp, signature, body] = input.splitn(4, |&byte| byte == b'\n').collect::<Vec<_>>()[..] else {
        return;
    };
    let Ok(secrets) = Secrets::new(Sender::Gate, secret) else { return };
    let verifier = Verifier::new(secrets);
    let accepts = |event: &str, timestamp: &[u8], signature: &[u8], body: &[u8]| {
        let names = ["x-o3o-event", "x-o3o-delivery", "x-o3o-timestamp", "x-o3o-signature"];
        let headers: Headers = names.into_iter().zip([event.as_bytes(), b"d", timestamp, signature]).collect();
        let now = Timestamp::constant(NOW, 0);
        let accepted = verifier.verify(headers, body, now).is_ok();
        assert_eq!(verifier.diagnose(headers, body, now).is_ok(), accepted);
        accepted
    };

    let mac = Hmac::<sha2::Sha256>::new_from_slice(secret).expect("any key will do");
    let tag = const_hex::encode(mac.chain_update([timestamp, b".", body].concat()).finalize().into_bytes());
    let right = format!("sha256={tag}").into_bytes();
    let seconds =
        str::from_utf8(timestamp).ok().filter(|text| !text.starts_with(['+', '-'])).and_then(|text| text.parse().ok());
    let is_fresh = seconds.is_some_and(|seconds: i64| (NOW - 300..=NOW + 300).contains(&seconds));
    let is_right = signature.starts_with(b"sha256=") && signature.eq_ignore_ascii_case(&right);
    assert_eq!(accepts("document.saved", timestamp, signature, body), is_fresh && is_right);
    assert_eq!(accepts("document.saved", timestamp, &right, body), is_fresh);

    assert!(!accepts("job.done", timestamp, &right, body), "the other sender");
    assert!(!accepts("document.saved", &[b"0", timestamp].concat(), &right, body), "the same time, spelled otherwise");
    assert!(!accepts("document.saved", timestamp, &right, &[body, b"\n"].concat()), "a longer body");
    assert!(signature == body || !accepts("document.saved", timestamp, &right, signature), "another body");
    if !body.is_empty() {
        let mut flipped = body.to_vec();
        flipped[input.len() * 31 % body.len()] ^= 1 << (input.len() % 8);
        assert!(!accepts("document.saved", timestamp, &right, &flipped), "one other bit");
    }
});
