"""Removes one safeguard at a time from a copy of the core, and checks that the simulation fails.

Usage: python3 .ci/sabotage.py [TEXT...]. With arguments, only the mutations whose name contains one of them are run.
Every mutation is checked to still apply.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parent.parent
WORK_DIRECTORY = CHECKOUT / "target/sabotage"
SOURCE = "o3o-webhook-core/src"
SEED_RANGES = ["0..200", "200..3000"]


class Mutation(NamedTuple):
    name: str
    file: str
    original: str
    replacement: str


MUTATIONS = [
    Mutation("an older save follows a crash", "order/key_state.rs", "self.in_doubt_version.max(version)", "None"),
    Mutation("a poison event runs forever", "order/sorting.rs", "crash_count < MAX_CRASHES", "true"),
    Mutation(
        "a process counts its own lost lease",
        "engine/executor.rs",
        "=> Interruption::LeaseLost",
        "=> Interruption::Crash",
    ),
    Mutation("a restart of O3O loses saves", "order/epoch.rs", "contradicts || is_far ||", "is_far ||"),
    Mutation("a clock that ran ahead blocks saves", "order/epoch.rs", "timestamp <= self.horizon ||", "true ||"),
    Mutation("a retry cycle is unbounded", "order/retry.rs", "PER_CYCLE: usize = 3", "PER_CYCLE: usize = 999"),
    Mutation("an outage skips saves", "order/retry.rs", "=> oldest.or(unordered)", "=> newest.or(unordered)"),
    Mutation("shutdown waits for a stalled handler", "engine/shutdown.rs", "draining, 15)", "draining, 300)"),
    Mutation("a completed invocation runs again", "engine/executor.rs", "before_failure.is_some()", "false"),
    Mutation("an invocation is not marked", "engine/executor.rs", "{ Some(planned.entry.fingerprint) }", "{ None }"),
    Mutation("a close retires a key in use", "order/keys.rs", "&& is_over(given, ended)", "&& true"),
    Mutation("the clock offset is ignored", "order/keys.rs", "end.checked_add(offset).unwrap_or(end)", "end"),
    Mutation("an old session overwrites content", "order/plan.rs", "keys.is_latest(session)", "true"),
    Mutation("open does not wait for an upload", "order/keys.rs", "return Opening::WaitForReplacement", "(fresh, 0)"),
]


def find_violation(copy: Path) -> str | None:
    """Runs the simulation in `copy`, and returns its first violation."""
    command = "cargo test -q -p o3o-webhook-core --features sqlite,testing --test simulation memory"
    for seeds in SEED_RANGES:
        environment = os.environ | {"CARGO_TARGET_DIR": str(WORK_DIRECTORY / "target"), "O3O_SIM_SEEDS": seeds}
        result = subprocess.run(command.split(), cwd=copy, env=environment, capture_output=True, text=True, check=False)
        if violation := re.search(r"\d+ violations:\n(.*)", result.stdout):
            return violation[1]
        if result.returncode != 0:
            sys.exit(result.stdout + result.stderr)
    return None


def main() -> int:
    copy = WORK_DIRECTORY / "source"
    shutil.rmtree(copy, ignore_errors=True)
    # New modification times, so that Cargo never reuses the build of an earlier mutation.
    shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns("target", ".git"), copy_function=shutil.copy)
    survivor_count = 0
    for name, file, original, replacement in MUTATIONS:
        path = copy / SOURCE / file
        source = path.read_text(encoding="utf-8")
        if source.count(original) != 1:
            sys.exit(f"{file} has {original!r} {source.count(original)} times, expected once")
        if not any(text in name for text in sys.argv[1:] or [""]):
            continue
        path.write_text(source.replace(original, replacement), encoding="utf-8")
        violation = find_violation(copy)
        path.write_text(source, encoding="utf-8")
        print(f"{name}: {f'{violation[:60]} … {violation[-50:]}' if violation else 'NOT DETECTED'}", flush=True)
        survivor_count += violation is None
    return survivor_count


if __name__ == "__main__":
    sys.exit(main())
