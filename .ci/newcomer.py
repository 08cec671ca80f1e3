"""Builds the README's programs in new projects outside the checkout, and has each handle a callback.

It does so from the packaged crates and from a git URL, which sees only what is committed. It then
checks that the crates fit beside sqlx and diesel, and beside both ends of the rusqlite range,
that they leave an application's rustls alone, and that signing tokens brings in no HTTP client or TLS.
"""

import os
import re
import socket
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

from projects import CHECKOUT, ENVIRONMENT, TARGET, code_blocks, core_with, new_project, run

CRATES = ["o3o-webhook-core", "o3o-webhook-axum", "o3o-webhook-actix"]
GIT_SOURCE = re.compile(r'^(o3o-webhook-\w+) = \{ git = "[^"]+"', re.MULTILINE)
NEIGHBOURS = [
    'sqlx = { version = "0.9", default-features = false, features = ["postgres", "sqlite", "runtime-tokio"] }',
    'diesel = { version = "2", default-features = false, features = ["postgres", "sqlite"] }',
    'rusqlite = "=0.32.0"',
    'rusqlite = "0.44"',
]
# Each program panics if its project enables a second provider.
RUSTLS_PROVIDERS = ["ring", "aws_lc_rs"]
RUSTLS_PROGRAM = "#[allow(deprecated)] fn main() { let _ = rustls::ClientConfig::builder(); }"
TOKEN_PROGRAM = """
use o3o_webhook_core::{Timestamp, auth::{EmbedConfig, EmbedTokens}};
fn main() {
    EmbedTokens::new("a secret").unwrap().sign(&EmbedConfig::new("key", "url"), Timestamp::now()).unwrap();
}
"""


def readme_programs() -> list[tuple[str, str]]:
    """The dependencies and the code of the axum program, then of the actix one."""
    manifests, sources = (code_blocks("README.md", language) for language in ("toml", "rust"))
    return [(manifests[index], sources[index]) for index in (0, 1)]


def unpack_crates(folder: Path) -> None:
    run("cargo", "package", "--quiet", "--allow-dirty", *(f"--package={crate}" for crate in CRATES))
    for crate in CRATES:
        archive = max((TARGET / "package").glob(f"{crate}-*.crate"), key=os.path.getmtime)
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
        (folder / archive.stem).rename(folder / crate)


def from_packages(dependencies: str, folder: Path) -> str:
    dependencies = GIT_SOURCE.sub(rf'\1 = {{ path = "{folder}/\1"', dependencies)
    return f'{dependencies}\n[patch.crates-io]\no3o-webhook-core = {{ path = "{folder}/o3o-webhook-core" }}\n'


def from_git(dependencies: str) -> str:
    return GIT_SOURCE.sub(rf'\1 = {{ git = "{CHECKOUT.as_uri()}"', dependencies)


def is_listening() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", 3000)) == 0


def handle_a_callback(project: Path, tool: Path) -> None:
    run("cargo", "build", "--quiet", cwd=project)
    assert not is_listening(), "the README's programs need port 3000"
    with subprocess.Popen(TARGET / "debug/app", cwd=project, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as app:
        try:
            deadline = time.monotonic() + 30
            while not is_listening():
                assert app.poll() is None and time.monotonic() < deadline, "the program did not start"
                time.sleep(0.05)
            run(tool, "send", "saved", "--to", "http://127.0.0.1:3000/o3o/callback", "--key", "first-document")
        finally:
            app.kill()
        assert "first-document" in app.communicate()[0], "the handler did not print the save"


def the_whole_job_compiles(folder: Path) -> None:
    dependencies = readme_programs()[0][0].replace('["sqlite"]', '["sqlite", "download"]')
    source = f"#![allow(dead_code)]\n{code_blocks('README.md', 'rust')[2]}\nfn main() {{}}\n"
    run("cargo", "check", "--quiet", cwd=new_project(folder, from_packages(dependencies, folder), source))
    print("The README's whole job compiles", flush=True)


def rustls_is_left_alone(folder: Path) -> None:
    for provider in RUSTLS_PROVIDERS:
        rustls = f'rustls = {{ version = "0.23", default-features = false, features = ["std", "{provider}"] }}\n'
        dependencies = core_with(["cli", "download", "metrics"], folder) + rustls
        run("cargo", "run", "--quiet", cwd=new_project(folder, dependencies, RUSTLS_PROGRAM))
        print(f"Runs beside rustls with {provider}", flush=True)


def tokens_need_no_network_code(folder: Path) -> None:
    project = new_project(folder, core_with(["tokens"], folder), TOKEN_PROGRAM)
    run("cargo", "run", "--quiet", cwd=project)
    names = re.findall(r'^name = "(.*)"', (project / "Cargo.lock").read_text(encoding="utf-8"), re.MULTILINE)
    unwanted = [name for name in names if re.search("hyper|reqwest|ssl|tls", name)]
    assert not unwanted, f"signing a token needs {unwanted}"
    print("Signs a token with no HTTP client or TLS", flush=True)


def main() -> None:
    programs = readme_programs()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        unpack_crates(folder)
        ways = [
            ("packages", ["--path", str(folder / CRATES[0])], [from_packages(it, folder) for it, _ in programs]),
            ("git", ["--git", CHECKOUT.as_uri(), CRATES[0]], [from_git(it) for it, _ in programs]),
        ]
        for way, origin, manifests in ways:
            print(f"From {way}:", flush=True)
            run("cargo", "install", "--quiet", "--debug", "--features=cli", "--root", folder / way, *origin, cwd=folder)
            for manifest, (_, source) in zip(manifests, programs, strict=True):
                handle_a_callback(new_project(folder, manifest, source), folder / way / "bin/o3o-webhook")

        dependencies, source = programs[0]
        for neighbour in NEIGHBOURS:
            project = new_project(folder, from_packages(f"{dependencies}{neighbour}\n", folder), source)
            run("cargo", "check", "--quiet", cwd=project)
            print(f"Compiles beside {neighbour}", flush=True)
        the_whole_job_compiles(folder)
        rustls_is_left_alone(folder)
        tokens_need_no_network_code(folder)


if __name__ == "__main__":
    main()
