//! The config that opens an editor.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Claims, jwt};
use crate::base::config_error::{ConfigError, require};

/// What an embed token carries. Each part has `extra` for options that this release does not know.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EmbedConfig {
    /// The document to open.
    pub document: DocumentConfig,
    /// Who edits it, and where callbacks go.
    pub editor: EditorConfig,
    /// Interface options, such as `closeButton`.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub ui: Map<String, Value>,
    /// Further top-level options. `iat` and `exp` do not belong here: the signer sets them.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

/// The `document` part of an [`EmbedConfig`].
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct DocumentConfig {
    /// Comes back in every callback. After a close, the next opening needs a new one.
    pub key: String,
    /// Where O3O fetches the file.
    pub url: String,
    /// The display name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    /// The extension, such as `docx`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file_type: Option<String>,
    /// Further options.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

/// Leaves out the URL, which is often signed.
impl fmt::Debug for DocumentConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DocumentConfig").field("key", &self.key).field("title", &self.title).finish_non_exhaustive()
    }
}

/// The `editor` part of an [`EmbedConfig`].
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct EditorConfig {
    /// Such as `edit`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<String>,
    /// The interface language, such as `vi`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lang: Option<String>,
    /// Who opens the editor.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<UserConfig>,
    /// Your receiver's route, as O3O reaches it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub callback_url: Option<String>,
    /// Further options.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

/// Leaves out the callback URL, which may carry a token.
impl fmt::Debug for EditorConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EditorConfig").field("mode", &self.mode).field("user", &self.user).finish_non_exhaustive()
    }
}

/// The `editor.user` part of an [`EmbedConfig`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct UserConfig {
    /// Your id for the person.
    pub id: String,
    /// The display name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Further options.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl EmbedConfig {
    /// Opens the file at `url` for editing, under `key`.
    pub fn new(key: impl Into<String>, url: impl Into<String>) -> Self {
        let document =
            DocumentConfig { key: key.into(), url: url.into(), title: None, file_type: None, extra: Map::new() };
        Self { document, editor: EditorConfig::default(), ui: Map::new(), extra: Map::new() }.mode("edit")
    }

    /// Sets `document.title`.
    pub fn title(mut self, title: impl Into<String>) -> Self {
        self.document.title = Some(title.into());
        self
    }

    /// Sets `document.fileType`.
    pub fn file_type(mut self, extension: impl Into<String>) -> Self {
        self.document.file_type = Some(extension.into());
        self
    }

    /// Sets `editor.mode`.
    pub fn mode(mut self, mode: impl Into<String>) -> Self {
        self.editor.mode = Some(mode.into());
        self
    }

    /// Sets `editor.lang`.
    pub fn lang(mut self, lang: impl Into<String>) -> Self {
        self.editor.lang = Some(lang.into());
        self
    }

    /// Sets `editor.user`.
    pub fn user(mut self, id: impl Into<String>, name: impl Into<String>) -> Self {
        self.editor.user = Some(UserConfig { id: id.into(), name: Some(name.into()), extra: Map::new() });
        self
    }

    /// Sets `editor.callbackUrl`. Without it, O3O reports no save.
    pub fn callback_url(mut self, url: impl Into<String>) -> Self {
        self.editor.callback_url = Some(url.into());
        self
    }

    /// Sets one option under `ui`.
    pub fn ui(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.ui.insert(name.into(), value.into());
        self
    }

    /// `callback_url` for `callbackUrl` would pass as an unknown option, and every save would go unreported.
    pub(super) fn claims(&self) -> Result<Claims, ConfigError> {
        let misspelled = |extra: &Map<String, Value>, known: &[&'static str]| {
            let is_meant =
                |known: &str| extra.keys().any(|name| name.replace(['_', '-', ' '], "").eq_ignore_ascii_case(known));
            known.iter().try_for_each(|known| {
                require(!is_meant(known), known, "is misspelled or misplaced in the embed config")
            })
        };
        for claim in ["iat", "exp"] {
            require(
                !self.extra.contains_key(claim),
                claim,
                "is set by the signer: remove it, and give a lifetime of up to 24 hours",
            )?;
        }
        require(!self.extra.contains_key("aud"), "aud", "makes O3O refuse the token: remove it")?;
        if let Some(setting) = jwt::mistyped_label(&self.extra) {
            return Err(ConfigError::Invalid { setting, rule: "must be a string" });
        }
        misspelled(&self.extra, &["document", "editor", "ui", "callbackUrl"])?;
        misspelled(&self.document.extra, &["key", "url", "title", "fileType", "callbackUrl"])?;
        misspelled(&self.editor.extra, &["mode", "lang", "user", "callbackUrl"])?;
        Ok(serde_json::to_value(self).and_then(serde_json::from_value).expect("a struct becomes a JSON object"))
    }
}
