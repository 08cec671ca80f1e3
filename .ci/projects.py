"""Makes and runs Cargo projects outside the checkout, from the code in its Markdown pages."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
TARGET = CHECKOUT / "target/newcomer"
ENVIRONMENT = os.environ | {
    "CARGO_TARGET_DIR": str(TARGET),
    "CARGO_PROFILE_DEV_DEBUG": "false",
    "O3O_EMBED_CALLBACK_SECRET": "a-newcomers-secret",
}


def run(*command: str | Path, cwd: Path = CHECKOUT) -> None:
    subprocess.run(command, cwd=cwd, env=ENVIRONMENT, check=True)


def code_blocks(page: str, language: str) -> list[str]:
    return re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / page).read_text(encoding="utf-8"), re.DOTALL)


def core_with(features: list[str], folder: Path) -> str:
    return f'[dependencies]\no3o-webhook-core = {{ path = "{folder}/o3o-webhook-core", features = {features} }}\n'


def new_project(parent: Path, dependencies: str, source: str) -> Path:
    project = Path(tempfile.mkdtemp(dir=parent))
    (project / "src").mkdir()
    (project / "Cargo.toml").write_text(f'[package]\nname = "app"\nedition = "2024"\n\n{dependencies}', "utf-8")
    (project / "src/main.rs").write_text(source, "utf-8")
    return project
