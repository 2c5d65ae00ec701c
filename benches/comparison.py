"""What all comparisons share: their exit, running a command, and building rcx."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from report import UNITS

ROOT = Path(__file__).resolve().parent.parent
RCX = "rcx"


class BenchError(Exception):
    """A run that gave no figures."""


def run_comparison(main: Callable[[], int | None]) -> None:
    """Exits with what `main` returns, or with 2 if something could not be measured."""
    try:
        sys.exit(main())
    except BenchError as error:
        print(f"{Path(sys.argv[0]).stem}: {error}", file=sys.stderr)
        sys.exit(2)


def output_of(command: list[str], environment: dict[str, str], seconds: float) -> str:
    """Runs a command to its end, or asks it to end so that a launcher takes its ranks along."""
    try:
        process = subprocess.Popen(
            command,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
        )
    except OSError as error:
        raise BenchError(f"cannot run {command[0]}: {error.strerror}") from error
    try:
        output, _ = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired as error:
        process.terminate()
        raise BenchError(f"{shlex.join(command)} took over {seconds} s") from error
    if process.returncode != 0:
        raise BenchError(f"{shlex.join(command)} exited with {process.returncode}")
    return output


def release_build() -> Path:
    """Builds rcx from this checkout."""
    build = ["env", "-C", str(ROOT), "cargo", "build", "--release"]
    output_of(build, {}, 3600)
    return Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release" / RCX


def sizes(text: str) -> list[int]:
    """Reads a list such as 8,64K,16M."""
    parts = [re.fullmatch(r"([1-9]\d*)([KMG]?)", part.upper()) for part in text.split(",")]
    if not all(parts):
        raise ValueError(text)
    return sorted({int(part[1]) * UNITS[part[2]] for part in parts if part})
