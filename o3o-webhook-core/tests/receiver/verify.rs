//! Signatures and headers. Each test puts one fault into a valid request.

use http::HeaderMap;
use o3o_webhook_core::testing::{self, GATE_SECRET, TestCallback};
use o3o_webhook_core::{Code, ConfigError, Headers, Secrets, Sender, Verifier};

use crate::rig::{saved, seconds, time};

/// Secret, timestamp, body, and what `printf '%s.%s' TIMESTAMP BODY | openssl dgst -sha256 -hmac SECRET` printed.
fn openssl_vectors() -> [(String, &'static str, &'static str, &'static str); 5] {
    let closed = r#"{"status":"closed","key":"k","version":0,"timestamp":"2027-01-15T08:00:00Z"}"#;
    [
        (
            "gate-secret".into(),
            "1800000000",
            closed,
            "c35577fc7564126bb039da18c6db4acc409bdae6ae71c909f12e30b3b8375d6c",
        ),
        ("gate-secret".into(), "1800000000", "", "c7ac1e7e8b78f830d37754911c71e475008cb1ffdddacd7cae9a24028e1f1ae6"),
        (
            "khóa bí mật".into(),
            "1800000000",
            "Hợp đồng",
            "4baae7df095a84691ffc0e7cac9e6c458d840044c2a7512b39221029a7c8d83f",
        ),
        ("k".repeat(200), "1800000000", "{}", "8dc9a898a9a4e46659e720c9aac2ed5c3b9efc3d9740b91a25d1789d3edfddc1"),
        ("gate-secret".into(), "01800000000", "{}", "795befd8b7e7b1b8dfe49fd649b3c7627dd824163aa71579dc3d2fb557b85af4"),
    ]
}

fn gate(secret: &str) -> Secrets {
    Secrets::new(Sender::Gate, secret).unwrap()
}

fn headers(callback: &TestCallback) -> HeaderMap {
    callback.request("/").headers().clone()
}

fn check(secrets: Secrets, callback: &TestCallback) -> Result<Sender, Code> {
    let (headers, body) = (headers(callback), callback.body());
    Verifier::new(secrets).verify(&headers, &body, time(0)).map(|verified| verified.sender()).map_err(|it| it.code())
}

fn with_header(name: &'static str, value: Option<&[u8]>) -> Result<(), Code> {
    let callback = saved(1, 0);
    let (mut headers, body) = (headers(&callback), callback.body());
    headers.remove(name);
    headers.extend(value.map(|value| (name.parse::<http::HeaderName>().unwrap(), value.try_into().unwrap())));
    let verified = Verifier::new(testing::secrets()).verify(&headers, &body, time(0));
    verified.and_then(|verified| verified.parse()).map(drop).map_err(|refusal| refusal.code())
}

#[test]
fn signatures_made_by_openssl_verify_whatever_the_case_of_the_header_names() {
    for (secret, timestamp, body, tag) in openssl_vectors() {
        let signature = format!("sha256={tag}");
        let pairs = [
            ("X-O3O-Event", "document.closed"),
            ("X-O3O-DELIVERY", "d-1"),
            ("x-o3o-timestamp", timestamp),
            ("X-O3o-Signature", &signature),
            ("x-o3o-timestamp", "a repeat, which does not count"),
        ];
        let decoys = ["x-o3o-echo", "x-o3o-date", "x-o3o-trace", "x-o3o-sender"].map(|name| (name, ""));
        let headers: Headers = decoys.into_iter().chain(pairs).map(|(name, value)| (name, value.as_bytes())).collect();
        let verified = Verifier::new(gate(&secret)).verify(headers, body.as_bytes(), time(0)).unwrap();
        assert_eq!(verified.body(), body.as_bytes());
    }
}

#[test]
fn every_bit_of_the_signature_and_every_byte_of_the_body_counts() {
    let (callback, verifier) = (saved(1, 0), Verifier::new(testing::secrets()));
    let (headers, body) = (headers(&callback), callback.body());
    let tag = const_hex::decode(&headers["x-o3o-signature"].as_bytes()[7..]).unwrap();
    for bit in 0..256 {
        let mut wrong = tag.clone();
        wrong[bit / 8] ^= 1 << (bit % 8);
        let signature = format!("sha256={}", const_hex::encode(wrong));
        assert_eq!(with_header("x-o3o-signature", Some(signature.as_bytes())), Err(Code::SignatureMismatch));
    }
    for index in 0..body.len() {
        let mut changed = body.to_vec();
        changed[index] ^= 1;
        assert_eq!(verifier.verify(&headers, &changed, time(0)).unwrap_err().code(), Code::SignatureMismatch);
    }
}

#[test]
fn a_timestamp_may_be_300_seconds_off_but_not_301() {
    for (offset, expected) in [(300, Ok(Sender::Gate)), (301, Err(Code::TimestampOutOfRange))] {
        assert_eq!(check(testing::secrets(), &saved(1, offset)), expected);
        assert_eq!(check(testing::secrets(), &saved(1, -offset)), expected);
    }
    let (callback, wide) = (saved(1, 412), Verifier::new(testing::secrets()).tolerance(seconds(412)));
    assert!(wide.verify(&headers(&callback), &callback.body(), time(0)).is_ok());
    let refusal = wide.tolerance(seconds(411)).verify(&headers(&callback), &callback.body(), time(0)).unwrap_err();
    assert!(refusal.to_string().contains("clocks are 412 s apart"), "{refusal}");
}

#[test]
fn each_faulty_header_has_its_own_code() {
    let (long, digits) = ("d".repeat(257), "0".repeat(64));
    let prefixed = format!("sha256=0x{digits}");
    let cases: [(&str, Option<&[u8]>, Code); 20] = [
        ("x-o3o-signature", None, Code::SignatureMissing),
        ("x-o3o-signature", Some(b""), Code::SignatureMalformed),
        ("x-o3o-signature", Some(digits.as_bytes()), Code::SignatureMalformed),
        ("x-o3o-signature", Some(prefixed.as_bytes()), Code::SignatureMalformed),
        ("x-o3o-signature", Some(&[b"sha256=", &[b'g'; 64][..]].concat()), Code::SignatureMalformed),
        ("x-o3o-timestamp", None, Code::TimestampMissing),
        ("x-o3o-timestamp", Some(b""), Code::TimestampMalformed),
        ("x-o3o-timestamp", Some(b"+1800000000"), Code::TimestampMalformed),
        ("x-o3o-timestamp", Some(b"1800000000.0"), Code::TimestampMalformed),
        ("x-o3o-timestamp", Some(b"-9223372036854775808"), Code::TimestampMalformed),
        // 2^64 more than the right time, which would wrap round to it.
        ("x-o3o-timestamp", Some(b"18446744075509551616"), Code::TimestampMalformed),
        ("x-o3o-timestamp", Some(b"18446744073709551615"), Code::TimestampOutOfRange),
        ("x-o3o-timestamp", Some(b"1800000001"), Code::SignatureMismatch),
        ("x-o3o-event", None, Code::EventMissing),
        ("x-o3o-event", Some(b"document.closed"), Code::EventMismatch),
        ("x-o3o-event", Some(b"job.done"), Code::SignatureMismatch),
        ("x-o3o-delivery", None, Code::DeliveryMissing),
        ("x-o3o-delivery", Some(b""), Code::DeliveryMissing),
        ("x-o3o-delivery", Some(b"\xff"), Code::DeliveryMissing),
        ("x-o3o-delivery", Some(long.as_bytes()), Code::DeliveryMissing),
    ];
    for (name, value, code) in cases {
        assert_eq!(with_header(name, value), Err(code), "{name}: {value:?}");
    }
    assert_eq!(with_header("x-o3o-delivery", Some(&long.as_bytes()[1..])), Ok(()));
}

#[test]
fn a_sender_has_several_secrets_and_none_of_the_others() {
    let rotating = || gate("new").and(Sender::Gate, "old").unwrap().and(Sender::DocBuilder, "builder").unwrap();
    let job =
        |secret| TestCallback::job_done("j").at(time(0)).signed_with(Secrets::new(Sender::DocBuilder, secret).unwrap());
    assert_eq!(check(rotating(), &saved(1, 0).signed_with(gate("new"))), Ok(Sender::Gate));
    assert_eq!(check(rotating(), &saved(1, 0).signed_with(gate("old"))), Ok(Sender::Gate));
    assert_eq!(check(rotating(), &job("builder")), Ok(Sender::DocBuilder));
    assert_eq!(check(rotating(), &saved(1, 0).signed_with(gate("builder"))), Err(Code::SignatureMismatch));
    assert_eq!(check(rotating(), &job("new")), Err(Code::SignatureMismatch));
}

#[test]
fn docbuilders_secret_cannot_pass_a_save_off_as_its_own_event() {
    let body = saved(1, 0).field("event", "document.saved").body();
    let disguised = TestCallback::raw("job.done", body.clone()).signed_at(time(0));
    let headers = headers(&disguised);
    let verified = Verifier::new(testing::secrets()).verify(&headers, &body, time(0)).unwrap();
    assert_eq!(verified.parse().unwrap_err().code(), Code::EventMismatch);
}

#[test]
fn a_mismatch_is_diagnosed() {
    let signed = |body: &'static str| TestCallback::raw("document.saved", body).signed_at(time(0));
    let plain = || signed("{\n}");
    let cases = [
        (
            testing::secrets(),
            plain().signed_with(gate(testing::DOCBUILDER_SECRET)),
            "{\n}",
            "O3O_DOCBUILDER_CALLBACK_SECRET may be swapped",
        ),
        (Secrets::new(Sender::DocBuilder, "x").unwrap(), plain(), "{\n}", "set O3O_EMBED_CALLBACK_SECRET"),
        (testing::secrets(), plain(), "", "already"),
        (
            gate(&format!("{GATE_SECRET}\r\n")),
            plain(),
            "{\n}",
            "secret O3O_EMBED_CALLBACK_SECRET has a trailing newline",
        ),
        (
            gate("s"),
            plain().signed_with(gate("s\n")),
            "{\n}",
            "secret O3O_EMBED_CALLBACK_SECRET has a trailing newline",
        ),
        (gate(&format!("\"{GATE_SECRET}\"")), plain(), "{\n}", "O3O_EMBED_CALLBACK_SECRET is inside quotes"),
        (gate(&format!("'{GATE_SECRET}'\r")), plain(), "{\n}", "O3O_EMBED_CALLBACK_SECRET is inside quotes"),
        (gate("s"), plain().signed_with(gate("'s'")), "{\n}", "O3O_EMBED_CALLBACK_SECRET is inside quotes"),
        (testing::secrets(), plain(), "{\n}\n", "gained a trailing newline"),
        (testing::secrets(), signed("{}\n"), "{}", "lost its trailing newline"),
        (testing::secrets(), plain(), "{\r\n}\r\n", "CRLF"),
        (gate("another"), plain(), "{\n}", "differs from the O3O server's"),
    ];
    for (secrets, callback, body, cause) in cases {
        let refusal = Verifier::new(secrets).diagnose(&headers(&callback), body.as_bytes(), time(0)).unwrap_err();
        assert_eq!(refusal.code(), Code::SignatureMismatch);
        assert!(refusal.to_string().contains(cause), "{cause}: {refusal}");
    }
}

#[test]
fn blank_and_placeholder_secrets_are_errors() {
    let name = || "O3O_EMBED_CALLBACK_SECRET".to_owned();
    assert_eq!(Secrets::new(Sender::Gate, "").unwrap_err(), ConfigError::EmptySecret(name()));
    assert_eq!(gate("fine").and(Sender::Gate, " \r\n").unwrap_err(), ConfigError::EmptySecret(name()));
    for quoted in [r#""""#, "''", "``", "' '\r", r#""''""#, r#"\"\""#] {
        assert_eq!(Secrets::new(Sender::Gate, quoted).unwrap_err(), ConfigError::EmptySecret(name()), "{quoted}");
    }
    assert_eq!(Secrets::new(Sender::Gate, "x_CHANGE_ME_x").unwrap_err(), ConfigError::PlaceholderSecret(name()));
}

#[test]
fn debug_output_has_no_secret_signature_or_link_query() {
    let (callback, verifier) = (saved(1, 0), Verifier::new(testing::secrets()));
    let (map, body) = (headers(&callback), callback.body());
    let verified = verifier.verify(&map, &body, time(0)).unwrap();
    let shown = format!("{verifier:?} {:?} {verified:?} {:?}", Headers::from(&map), verified.parse().unwrap());
    for part in ["Key(..)", "Headers { .. }", "Verified { event", "/o3o/embed/files/doc_1?…"] {
        assert!(shown.contains(part), "{part} in {shown}");
    }
    for secret in [GATE_SECRET, "sig=", "sha256="] {
        assert!(!shown.contains(secret), "{secret} in {shown}");
    }
}

/// Runs itself again as a child, since a process cannot safely change its own environment.
#[test]
fn an_empty_variable_validates_nothing_and_the_set_ones_work() {
    if std::env::var_os("IS_CHILD").is_some() {
        let from_env = || Secrets::from_env().unwrap();
        assert_eq!(check(from_env(), &saved(1, 0).signed_with(gate("new"))), Ok(Sender::Gate));
        assert_eq!(check(from_env(), &saved(1, 0).signed_with(gate("old"))), Ok(Sender::Gate));
        // HMAC pads a key with zeros, so these sign as the blank secrets would.
        for blank in ["\0", "\"\"\0", "''\0"] {
            let job =
                TestCallback::job_done("j").at(time(0)).signed_with(Secrets::new(Sender::DocBuilder, blank).unwrap());
            assert_eq!(check(from_env(), &job), Err(Code::SignatureMismatch));
        }
        return;
    }
    for blank in ["", "\"\"", "''"] {
        let child = std::process::Command::new(std::env::current_exe().unwrap())
            .arg("an_empty_variable_validates_nothing")
            .envs([
                ("IS_CHILD", "1"),
                ("O3O_DOCBUILDER_CALLBACK_SECRET", blank),
                ("O3O_DOCBUILDER_CALLBACK_SECRET_PREVIOUS", blank),
            ])
            .envs([("O3O_EMBED_CALLBACK_SECRET", "new"), ("O3O_EMBED_CALLBACK_SECRET_PREVIOUS", "old")])
            .output();
        let report = String::from_utf8(child.unwrap().stdout).unwrap();
        assert!(report.contains("ok. 1 passed"), "{blank}: {report}");
    }
}
