"""Runs a test's own Java or JavaScript program against Conductor's real client libraries."""

import shutil
import tempfile
from pathlib import Path

from harness import downloads
from harness.process import run

# Compiling only with the quick JIT and collecting on one thread halves a short-lived JVM's CPU time.
FRUGAL_JVM = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")


def run_java(source: Path, *arguments: object) -> str:
    return run(downloads.jdk() / "java", *FRUGAL_JVM, "-cp", downloads.conductor_client_jars(), source, *arguments)


def run_javascript(source: Path, *arguments: object) -> str:
    # Node resolves imports from the script's own folder.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "node_modules").symlink_to(downloads.node_modules())
        return run("node", shutil.copy(source, folder), *arguments)
