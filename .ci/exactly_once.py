"""Runs the sqlx and diesel snippets of docs/exactly-once.md against Postgres. Start it under .ci/postgres."""

import hashlib
import os
import subprocess
import tempfile
import uuid
from pathlib import Path

from projects import CHECKOUT, code_blocks, core_with, new_project, run

PAGE = "docs/exactly-once.md"
TOKIO = 'tokio = { version = "1", features = ["macros", "rt-multi-thread"] }\n'
# In the page's order, each with the one thing that the page leaves to the reader.
POOLS = {"sqlx": "Pool::connect_lazy(url)", "diesel": "Pool::new(r2d2::ConnectionManager::new(url))"}
CONTENTS = [b"first", b"second"]


def psql(url: str, sql: str) -> list[str]:
    command = ["psql", "--no-psqlrc", "--quiet", "--no-align", "--tuples-only", "--command", sql, url]
    return subprocess.check_output(command, text=True).splitlines()


def check(project: Path, server: str, schema: str) -> None:
    database = f"snippet_{uuid.uuid4().hex}"
    url = f"{server.rpartition('/')[0]}/{database}"
    psql(server, f"CREATE DATABASE {database}")
    psql(url, schema)
    (project / "files").mkdir()
    run("cargo", "run", "--quiet", "--", url, *(content.decode() for content in CONTENTS), cwd=project)

    hashes = [hashlib.sha256(content).hexdigest() for content in CONTENTS]
    rows = psql(url, "SELECT key, sha256, rank() OVER (ORDER BY revision) FROM revisions ORDER BY revision")
    assert rows == [f"report|{sha256}|{rank}" for rank, sha256 in enumerate(hashes, 1)], rows
    assert psql(url, "SELECT saves FROM usage") == [str(len(CONTENTS))]
    files = {file.name: file.read_bytes() for file in (project / "files").iterdir()}
    assert files == dict(zip(hashes, CONTENTS, strict=True)), files


def main() -> None:
    server = os.environ["O3O_TEST_POSTGRES"]
    (schema,), (handler, *snippets) = code_blocks(PAGE, "sql"), code_blocks(PAGE, "rust")
    program = (CHECKOUT / ".ci/exactly_once.rs").read_text(encoding="utf-8")
    core = core_with(["postgres", "download", "testing"], CHECKOUT)
    with tempfile.TemporaryDirectory() as folder:
        for (driver, pool), dependency, snippet in zip(POOLS.items(), code_blocks(PAGE, "toml"), snippets, strict=True):
            source = f"{program}{handler}{snippet}fn connect(url: &str) -> Pool {{ {pool}.unwrap() }}\n"
            check(new_project(Path(folder), core + TOKIO + dependency, source), server, schema)
            print(f"Each save takes effect once with {driver}", flush=True)


if __name__ == "__main__":
    main()
