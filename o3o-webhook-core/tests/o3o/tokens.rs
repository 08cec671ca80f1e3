use std::process::Command;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use hmac::{Hmac, KeyInit, Mac};
use o3o_webhook_core::auth::*;
use o3o_webhook_core::testing::JWT_SECRET;
use o3o_webhook_core::{ConfigError, Timestamp};
use serde_json::{Value, json};

const NOW: i64 = 1_800_000_000;
const DAY: i64 = 24 * 3600;

fn signers() -> (DocBuilderTokens, EmbedTokens) {
    (DocBuilderTokens::new(JWT_SECRET).unwrap(), EmbedTokens::new(JWT_SECRET).unwrap())
}

fn config() -> EmbedConfig {
    let config =
        EmbedConfig::new("鍵-1", "https://app.example/1?sig=9").title("Báo cáo.docx").file_type("docx").lang("vi");
    config.user("u-1", "Lan").callback_url("https://app.example/cb").ui("closeButton", true)
}

/// A correctly signed token with any header, and these claims on top of a config.
fn forge(alg: &str, mut claims: Value) -> String {
    for part in ["document", "editor"] {
        claims.as_object_mut().unwrap().entry(part).or_insert(json!({}));
    }
    let signed = format!("{}.{}", BASE64.encode(json!({ "alg": alg }).to_string()), BASE64.encode(claims.to_string()));
    let tag = Hmac::<sha2::Sha256>::new_from_slice(JWT_SECRET.as_bytes()).unwrap().chain_update(&signed).finalize();
    format!("{signed}.{}", BASE64.encode(tag.into_bytes()))
}

/// The verdicts as a DocBuilder token and as an embed token.
fn check(token: &str, now: Timestamp) -> [Result<(), TokenError>; 2] {
    [signers().0.check(token, now).map(drop), signers().1.check(token, now).map(drop)]
}

#[test]
fn each_rule_is_refused_for_its_own_reason() {
    let both = |verdict: Result<(), TokenError>| [verdict.clone(), verdict];
    let (hs256, too_long) = (|claims| forge("HS256", claims), |seconds: i64| Err(TokenError::Lifetime(seconds as u64)));
    let valid = hs256(json!({ "exp": NOW }));
    let cases = [
        (hs256(json!({ "exp": NOW - 60 })), both(Ok(()))),
        (hs256(json!({ "exp": NOW as f64 + 0.5 })), both(Ok(()))),
        (hs256(json!({ "exp": NOW - 61 })), both(Err(TokenError::Expired(61)))),
        (hs256(json!({ "exp": NOW + DAY })), both(Ok(()))),
        (hs256(json!({ "exp": NOW + DAY + 1 })), both(too_long(DAY + 1))),
        (hs256(json!({ "iat": NOW - DAY, "exp": NOW + 3600 })), [Ok(()), too_long(DAY + 3600)]),
        (hs256(json!({ "iat": NOW + 60, "exp": NOW + 60 + DAY })), [too_long(DAY + 60), Ok(())]),
        (hs256(json!({ "iat": NOW + DAY, "exp": NOW + DAY + 600 })), both(Err(TokenError::IssuedInFuture(DAY as u64)))),
        (hs256(json!({ "iat": NOW + 61, "exp": NOW + 600 })), both(Err(TokenError::IssuedInFuture(61)))),
        (hs256(json!({ "iat": "today", "exp": NOW })), both(Err(TokenError::Claim("iat")))),
        (hs256(json!({ "sub": 7, "exp": NOW })), both(Err(TokenError::Claim("sub")))),
        (hs256(json!({ "jti": 7, "exp": NOW })), both(Err(TokenError::Claim("jti")))),
        (hs256(json!({ "aud": "o3o", "exp": NOW })), both(Err(TokenError::Audience))),
        (hs256(json!({ "exp": NOW + 600, "nbf": NOW + 60 })), both(Ok(()))),
        (hs256(json!({ "exp": NOW + 600, "nbf": NOW + 61 })), both(Err(TokenError::NotYetValid(61)))),
        (hs256(json!({})), both(Err(TokenError::Claim("exp")))),
        (hs256(json!({ "exp": NOW.to_string() })), both(Err(TokenError::Claim("exp")))),
        (hs256(json!({ "exp": NOW, "editor": null })), [Ok(()), Err(TokenError::Claim("editor"))]),
        (forge("none", json!({ "exp": NOW })), both(Err(TokenError::Algorithm("none".into())))),
        (forge("hs256", json!({ "exp": NOW })), both(Err(TokenError::Algorithm("hs256".into())))),
        (format!("{}.", valid.rsplit_once('.').unwrap().0), both(Err(TokenError::Signature))),
        (valid.replacen(".ey", ".Ey", 1), both(Err(TokenError::Signature))),
        (format!("{valid}.x"), both(Err(TokenError::Malformed("it does not have exactly two dots")))),
    ];
    for (index, (token, verdicts)) in cases.into_iter().enumerate() {
        assert_eq!(check(&token, Timestamp::constant(NOW, 0)), verdicts, "case {index}");
    }
}

#[test]
fn an_embed_token_carries_the_config_under_o3os_names() {
    let (mut config, now) = (config(), Timestamp::constant(NOW, 0));
    config.editor.extra.insert("newOption".to_owned(), 3.into());
    let token = signers().1.sign(&config, now).unwrap();
    let expected = json!({
        "document": { "key": "鍵-1", "url": "https://app.example/1?sig=9", "title": "Báo cáo.docx", "fileType": "docx" },
        "editor": {
            "mode": "edit", "lang": "vi", "user": { "id": "u-1", "name": "Lan" }, "callbackUrl": "https://app.example/cb", "newOption": 3,
        },
        "ui": { "closeButton": true }, "iat": NOW, "exp": NOW + 600,
    });
    assert_eq!(Value::from(signers().1.check(token.expose(), now).unwrap()), expected);
    let shown = format!("{token:?} {config:?} {:?}", signers());
    assert!(![token.expose(), "sig=", JWT_SECRET].iter().any(|secret| shown.contains(secret)), "{shown}");

    config.editor.extra.insert("callback_url".to_owned(), "x".into());
    assert!(matches!(signers().1.sign(&config, now), Err(ConfigError::Invalid { setting: "callbackUrl", .. })));
}

#[test]
fn a_config_that_o3o_would_refuse_is_not_signed() {
    for (claim, error) in [("aud", "aud makes O3O refuse the token: remove it"), ("sub", "sub must be a string")] {
        let mut config = config();
        config.extra.insert(claim.to_owned(), 7.into());
        assert_eq!(signers().1.sign(&config, Timestamp::now()).unwrap_err().to_string(), error);
    }
}

/// A token of each kind with the longest lifetime.
fn longest(now: Timestamp) -> [Token; 2] {
    let (day, (docbuilder, embed)) = (Duration::from_secs(DAY as u64), signers());
    [docbuilder.lifetime(day).unwrap().sign(now), embed.lifetime(day).unwrap().sign(&config(), now).unwrap()]
}

#[test]
fn a_token_of_24_hours_passes_a_server_whose_clock_is_a_minute_behind() {
    for token in longest(Timestamp::constant(NOW, 0)) {
        let claims = signers().0.check(token.expose(), Timestamp::constant(NOW - 60, 0)).unwrap();
        assert_eq!(claims["exp"], NOW + DAY - 60);
    }
}

#[test]
fn a_quoted_blank_is_no_secret_or_key() {
    let empty = |name: &str| ConfigError::EmptySecret(name.to_owned());
    for blank in ["\"\"", "''", &format!("\"{}\"", " ".repeat(32))] {
        assert_eq!(EmbedTokens::new(blank).unwrap_err(), empty("O3O_EMBED_JWT_SECRET"));
        assert_eq!(DocBuilderTokens::new(blank).unwrap_err(), empty("O3O_DOCBUILDER_JWT_SECRET"));
        assert_eq!(ApiKey::new(blank).unwrap_err(), empty("the DocBuilder API key"));
    }
}

#[test]
fn quotes_around_a_real_secret_or_key_are_named() {
    let log = tempfile::NamedTempFile::new().unwrap();
    tracing::subscriber::with_default(tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish(), || {
        DocBuilderTokens::new(JWT_SECRET).unwrap();
        EmbedTokens::new(format!("'{JWT_SECRET}'")).unwrap();
    });
    let log = std::fs::read_to_string(log).unwrap();
    assert!(log.contains("O3O_EMBED_JWT_SECRET is inside quotes") && log.lines().count() == 1, "{log}");
    assert!(!log.contains(JWT_SECRET));
    let error = ApiKey::new(&format!("\"{}\"", "k".repeat(30))).unwrap_err();
    assert_eq!(error.to_string(), "the DocBuilder API key is inside quotes: remove them");
}

#[test]
fn credentials_never_send_an_expired_token() {
    let credentials = Credentials::from(signers().0.subject("crm"));
    for now in [NOW, NOW + 30 * DAY].map(|second| Timestamp::constant(second, 0)) {
        let header = credentials.authorization(now);
        let claims = signers().0.check(header.to_str().unwrap().strip_prefix("Bearer ").unwrap(), now).unwrap();
        assert_eq!(Value::from(claims), json!({ "sub": "crm", "iat": now.as_second(), "exp": now.as_second() + 900 }));
        assert_eq!(format!("{header:?}"), "Sensitive");
    }
}

#[test]
fn secrets_keys_and_lifetimes_are_checked_at_start() {
    let rule = |error: ConfigError, rule: &str| assert!(error.to_string().contains(rule), "{error}");
    rule(DocBuilderTokens::new("ế".repeat(31)).unwrap_err(), "at least 32 characters");
    rule(EmbedTokens::new("secret\r").unwrap_err(), "carriage return");
    rule(signers().1.lifetime(Duration::from_secs(DAY as u64 + 1)).unwrap_err(), "24 hours");
    rule(signers().0.lifetime(Duration::ZERO).unwrap_err(), "1 second");
    for key in ["k".repeat(23), "k".repeat(129), format!("{}.", "k".repeat(30))] {
        rule(ApiKey::new(&key).unwrap_err(), "24 to 128");
    }
    rule(ApiKey::new(&format!("crm:{}", "k".repeat(30))).unwrap_err(), "name:key");
    rule(ApiKey::new("o3o_CHANGE_ME_CHANGE_ME_CHANGE_ME").unwrap_err(), "CHANGE_ME");
    assert!(DocBuilderTokens::new("ế".repeat(32)).unwrap().lifetime(Duration::from_secs(DAY as u64)).is_ok());

    let key = ApiKey::generate().unwrap();
    assert!(key.expose().starts_with("o3o_") && key.expose() != ApiKey::generate().unwrap().expose());
    assert_eq!(ApiKey::new(&format!("{}\r\n", key.expose())).unwrap().expose().len(), 52);
    assert_eq!(format!("{key:?}"), "ApiKey(..)");
}

/// `decode` prints a token's claims, and `encode` signs claims with an algorithm.
fn interoperates(run: impl Fn(&str, &[&str]) -> String, decode: &str, encode: &str) {
    let ((docbuilder, embed), now) = (signers(), Timestamp::now());
    let ours = [docbuilder.clone().subject("kế toán").sign(now), embed.sign(&config(), now).unwrap()];
    for token in ours {
        let theirs: Claims = serde_json::from_str(&run(decode, &[token.expose(), JWT_SECRET])).unwrap();
        assert_eq!(theirs, docbuilder.check(token.expose(), now).unwrap());
    }
    let cases = [
        ("HS256", Some(600), Ok(())),
        ("none", Some(600), Err(TokenError::Algorithm("none".into()))),
        ("HS512", Some(600), Err(TokenError::Algorithm("HS512".into()))),
        ("HS256", None, Err(TokenError::Claim("exp"))),
        ("HS256", Some(25 * 3600), Err(TokenError::Lifetime(25 * 3600))),
    ];
    for (algorithm, lifetime, verdict) in cases {
        let mut claims = serde_json::to_value(config()).unwrap();
        claims["iat"] = now.as_second().into();
        claims.as_object_mut().unwrap().extend(lifetime.map(|it| ("exp".to_owned(), (now.as_second() + it).into())));
        let token = run(encode, &[&claims.to_string(), if algorithm == "none" { "" } else { JWT_SECRET }, algorithm]);
        assert_eq!(check(&token, now), [verdict.clone(), verdict], "{algorithm} {lifetime:?}");
    }
}

fn interpreter(program: &'static str, flag: &'static str) -> impl Fn(&str, &[&str]) -> String {
    move |code, arguments| {
        let output = Command::new(program).args([flag, code]).args(arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }
}

#[test]
#[ignore = "needs python3 with PyJWT"]
fn tokens_interoperate_with_pyjwt() {
    interoperates(
        interpreter("python3", "-c"),
        "import json, jwt, sys; print(json.dumps(jwt.decode(sys.argv[1], sys.argv[2], algorithms=['HS256'])))",
        "import json, jwt, sys; print(jwt.encode(json.loads(sys.argv[1]), *sys.argv[2:]))",
    );
}

#[test]
#[ignore = "needs python3 with PyJWT"]
fn check_refuses_the_claims_that_pyjwt_refuses() {
    let verdict = "import jwt, sys
try: print(bool(jwt.decode(sys.argv[1], sys.argv[2], algorithms=['HS256'], leeway=60)))
except jwt.InvalidTokenError as error: print(type(error).__name__)";
    let now = Timestamp::now();
    let cases = [
        ("sub", json!("7"), "True", Ok(())),
        ("sub", json!(7), "InvalidSubjectError", Err(TokenError::Claim("sub"))),
        ("jti", json!(7), "InvalidJTIError", Err(TokenError::Claim("jti"))),
        ("aud", json!("o3o"), "InvalidAudienceError", Err(TokenError::Audience)),
        ("iat", json!(now.as_second() + 300), "ImmatureSignatureError", Err(TokenError::IssuedInFuture(300))),
    ];
    for (claim, value, theirs, ours) in cases {
        let token = forge("HS256", json!({ claim: value, "exp": now.as_second() + 600 }));
        assert_eq!(interpreter("python3", "-c")(verdict, &[&token, JWT_SECRET]), theirs);
        assert_eq!(check(&token, now), [ours.clone(), ours]);
    }
}

#[test]
#[ignore = "needs node with jsonwebtoken"]
fn tokens_interoperate_with_nodes_jsonwebtoken() {
    interoperates(
        interpreter("node", "-p"),
        "JSON.stringify(require('jsonwebtoken').verify(process.argv[1], process.argv[2], { algorithms: ['HS256'] }))",
        "require('jsonwebtoken').sign(JSON.parse(process.argv[1]), process.argv[2], { algorithm: process.argv[3] })",
    );
}
