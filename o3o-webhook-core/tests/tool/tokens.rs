use o3o_webhook_core::Timestamp;
use o3o_webhook_core::auth::{ApiKey, DocBuilderTokens, EmbedTokens};
use o3o_webhook_core::testing::JWT_SECRET;

use crate::{tool, tool_with};

const CONFIG: &str = r#"{
  "document": { "key": "k-1", "url": "https://app.example/1", "title": "Báo cáo.docx" },
  "editor": { "callbackUrl": "https://app.example/cb", "newOption": 1 }
}
"#;

#[tokio::test]
async fn a_docbuilder_token_passes_its_own_check_only() {
    let token = tool(&["token", "docbuilder", "--sub", "crm"]).await.ok();
    assert_eq!(DocBuilderTokens::new(JWT_SECRET).unwrap().check(token.trim(), Timestamp::now()).unwrap()["sub"], "crm");
    let check = ["token", "check", "docbuilder"];
    assert_eq!(tool_with(&check, &format!("Bearer {}\r\n", token.trim()), &[]).await.ok(), "valid\n");
    tool_with(&check, &token, &[("O3O_DOCBUILDER_JWT_SECRET", &"x".repeat(32))]).await.fails_with("signature");
    tool_with(&["token", "check", "embed"], &token, &[]).await.fails_with("`document`");
    tool(&["token", "docbuilder", "--lifetime", "90000"]).await.fails_with("24 hours");
    tool_with(&["token", "docbuilder"], "", &[("O3O_DOCBUILDER_JWT_SECRET", "")]).await.fails_with("is unset or empty");
}

#[tokio::test]
async fn a_config_is_signed_as_windows_saves_it_and_a_faulty_one_is_explained() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let sign = async |text: String| {
        std::fs::write(&file, text).unwrap();
        tool(&["token", "embed", file.path().to_str().unwrap()]).await
    };
    for text in [CONFIG.to_owned(), format!("\u{FEFF}{}", CONFIG.replace('\n', "\r\n"))] {
        let claims =
            EmbedTokens::new(JWT_SECRET).unwrap().check(sign(text).await.ok().trim(), Timestamp::now()).unwrap();
        assert!(claims["document"]["title"] == "Báo cáo.docx" && claims["editor"]["newOption"] == 1);
    }
    sign(CONFIG.replace(": 1 }", ": 1, }")).await.fails_with("trailing comma at line 3");
    sign(CONFIG.replacen('{', r#"{"exp": 9999999999,"#, 1)).await.fails_with("exp is set by the signer");
    sign(CONFIG.replace("callbackUrl", "callbackURL")).await.fails_with("callbackUrl is misspelled");
    sign(CONFIG.replace("\"key\"", "\"id\"")).await.fails_with("missing field `key`");
}

#[tokio::test]
async fn keygen_prints_a_key_that_o3o_accepts() {
    assert!(ApiKey::new(&tool(&["keygen"]).await.ok()).unwrap().expose().starts_with("o3o_"));
}
