//! The verifier, the parser and tokens, one call at a time.

use std::hint::black_box;
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use hmac::{Hmac, KeyInit, Mac};
use o3o_webhook_core::auth::{DocBuilderTokens, EmbedConfig, EmbedTokens};
use o3o_webhook_core::testing::{self, GATE_SECRET, JWT_SECRET, TestCallback};
use o3o_webhook_core::{Timestamp, Verifier};
use webhook_verify::{CustomScheme, Encoding, HashAlg, Provider};

type Rival<'a> = (&'a str, &'a dyn Fn());

fn race(title: &str, rivals: &[Rival<'_>]) {
    let nanoseconds = |call: &dyn Fn()| {
        let (start, mut calls) = (Instant::now(), 0);
        while start.elapsed() < Duration::from_millis(10) {
            (0..32).for_each(|_| call());
            calls += 32;
        }
        start.elapsed().as_nanos() as f64 / f64::from(calls)
    };
    let rounds: Vec<Vec<_>> = (0..41).map(|_| rivals.iter().map(|(_, call)| nanoseconds(call)).collect()).collect();
    crate::report(title, "ns", &rivals.iter().map(|(name, _)| *name).collect::<Vec<_>>(), &rounds);
}

pub fn run() {
    for size in [700, 16 << 10, 1 << 20] {
        let callback = crate::load::padded(TestCallback::saved("report-7", 3), size);
        verify(&callback);
        parse(&callback);
    }
    tokens(0);
    tokens(200);
}

fn verify(callback: &TestCallback) {
    let (headers, body, now) = (callback.request("/").headers().clone(), callback.body(), Timestamp::now());
    let (verifier, timestamp) = (Verifier::new(testing::secrets()), headers["x-o3o-timestamp"].as_bytes());
    let keyed = Hmac::<sha2::Sha256>::new_from_slice(GATE_SECRET.as_bytes()).unwrap();
    let tag = const_hex::decode(&headers["x-o3o-signature"].as_bytes()[7..]).unwrap();

    let scheme = Provider::Custom(CustomScheme {
        hash: HashAlg::Sha256,
        signature_header: "x-o3o-signature",
        timestamp_header: Some("x-o3o-timestamp"),
        encoding: Encoding::Hex,
        prefix: Some("sha256="),
        signed_string: |headers, body| [headers.get("x-o3o-timestamp").unwrap().as_bytes(), b".", body].concat(),
    });
    let secret = webhook_verify::Secret::new(GATE_SECRET);
    // This one knows only its own scheme, so it gets the same body signed its way.
    let standard = standardwebhooks::Webhook::from_bytes(GATE_SECRET.into()).unwrap();
    let signature = standard.sign("id", now.as_second(), &body).unwrap();
    let pairs = [
        ("webhook-id", "id".to_owned()),
        ("webhook-timestamp", now.as_second().to_string()),
        ("webhook-signature", signature),
    ];
    let standard_headers: HeaderMap =
        pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();

    let bare = || {
        keyed
            .clone()
            .chain_update(timestamp)
            .chain_update(".")
            .chain_update(black_box(&body))
            .verify_slice(&tag)
            .unwrap()
    };
    let ours = || assert!(verifier.verify(black_box(&headers), black_box(&body), black_box(now)).is_ok());
    race(
        &format!("Verify {} B", body.len()),
        &[
            ("pre-keyed bare HMAC", &bare),
            ("o3o-webhook", &ours),
            ("webhook-verify", &|| {
                webhook_verify::verify(scheme, &headers, black_box(&body), &secret, Default::default()).unwrap()
            }),
            ("standardwebhooks", &|| standard.verify(black_box(&body), &standard_headers).unwrap()),
        ],
    );
}

fn parse(callback: &TestCallback) {
    let (request, body) = (callback.request("/"), callback.body());
    let verified = Verifier::new(testing::secrets()).verify(request.headers(), &body, Timestamp::now()).unwrap();
    let value = || drop(black_box(serde_json::from_slice::<serde_json::Value>(&body).unwrap()));
    race(
        &format!("Parse {} B", body.len()),
        &[("serde_json::Value", &value), ("o3o-webhook", &|| drop(black_box(verified.parse().unwrap())))],
    );
}

fn tokens(options: usize) {
    let (docbuilder, embed, now) =
        (DocBuilderTokens::new(JWT_SECRET).unwrap(), EmbedTokens::new(JWT_SECRET).unwrap(), Timestamp::now());
    let config =
        EmbedConfig::new("report-7", "https://app.example/7").user("u-1", "Lan").callback_url("https://app.example/cb");
    let config = (0..options).fold(config, |config, number| config.ui(format!("option{number}"), true));
    let (short, long) = (docbuilder.sign(now), embed.sign(&config, now).unwrap());
    race(
        &format!("Tokens, with an embed token of {} B", long.expose().len()),
        &[
            ("sign for DocBuilder", &|| drop(black_box(docbuilder.sign(now)))),
            ("check for DocBuilder", &|| drop(black_box(docbuilder.check(short.expose(), now).unwrap()))),
            ("sign an embed config", &|| drop(black_box(embed.sign(&config, now).unwrap()))),
            ("check an embed config", &|| drop(black_box(embed.check(long.expose(), now).unwrap()))),
        ],
    );
}
