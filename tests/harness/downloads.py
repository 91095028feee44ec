"""Servers and clients from Maven Central and npm, and the last release, each kept in a cache outside the checkout."""

import functools
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from harness.process import PROJECT, run

KAFKA_VERSION = "4.4.0"
LOGGING = ("org.slf4j:slf4j-api:2.0.17", "org.slf4j:slf4j-simple:2.0.17")
OLDEST_JAVA = 21
RELEASE = "8b03615"


def cached(name: str, version: str, fill: Callable[[Path], object]) -> Path:
    """The folder that `fill` filled for this version, now or on an earlier run."""
    digest = hashlib.sha256(version.encode()).hexdigest()[:12]
    folder = Path(os.environ["DOWNBEAT_TEST_CACHE"]) / f"{name}-{digest}"
    with FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            print(f"Preparing {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            (folder / "complete").touch()
    return folder


def _jdk_version(home: Path) -> int:
    release = home / "release"
    found = (
        (home / "bin/javac").exists() and release.exists() and re.search(r'JAVA_VERSION="(\d+)', release.read_text())
    )
    return int(found[1]) if found else 0


@functools.cache
def jdk() -> Path:
    """The `bin` folder of a JDK new enough for Conductor, which is often not the default one."""
    homes = list(Path("/usr/lib/jvm").glob("*"))
    if "JAVA_HOME" in os.environ:
        homes.append(Path(os.environ["JAVA_HOME"]))
    if suitable := [home for home in homes if _jdk_version(home) >= OLDEST_JAVA]:
        return max(suitable, key=_jdk_version) / "bin"
    if shutil.which("micromamba"):
        create = ("micromamba", "create", "--yes", "--channel", "conda-forge", "openjdk=25", "--prefix")
        return cached("jdk", "25", lambda folder: run(*create, folder / "env")) / "env/lib/jvm/bin"
    raise RuntimeError(
        f"Conductor needs a JDK {OLDEST_JAVA} or later. Install one (on Debian 13: openjdk-21-jdk-headless) "
        "and set JAVA_HOME, or install micromamba and it will be fetched from conda-forge."
    )


def class_path(name: str, *artifacts: str) -> str:
    """These `group:artifact:version` jars and all that they depend on."""

    def fill(folder: Path) -> None:
        element = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
        dependencies = "".join(element.format(*artifact.split(":")) for artifact in artifacts)
        (folder / "pom.xml").write_text(
            f"<project><modelVersion>4.0.0</modelVersion><groupId>downbeat</groupId><artifactId>{name}</artifactId>"
            f"<version>0</version><dependencies>{dependencies}</dependencies></project>"
        )
        run("mvn", "--batch-mode", "--quiet", "dependency:copy-dependencies", "-DoutputDirectory=lib", cwd=folder)

    return f"{cached(name, ' '.join(artifacts), fill)}/lib/*"


def kafka_jars() -> str:
    broker = (f"org.apache.kafka:{artifact}:{KAFKA_VERSION}" for artifact in ("kafka_2.13", "kafka-tools"))
    return class_path("kafka", *LOGGING, *broker)


def conductor_server_jar() -> Path:
    artifact = "org.conductoross:conductor-server:3.32.1:jar:boot"
    copy = ("mvn", "--batch-mode", "--quiet", "dependency:copy", f"-Dartifact={artifact}")
    folder = cached("conductor", artifact, lambda folder: run(*copy, f"-DoutputDirectory={folder}", cwd=folder))
    return next(folder.glob("*.jar"))


def conductor_client_jars() -> str:
    return class_path("conductor-client", *LOGGING, "org.conductoross:conductor-client:6.0.0")


def npm_packages(name: str, *packages: str) -> Path:
    # The Conductor client's peer dependencies disagree about zod.
    install = ("npm", "install", "--legacy-peer-deps", "--ignore-scripts", "--no-audit", "--no-fund", *packages)
    return cached(name, " ".join(packages), lambda folder: run(*install, "--prefix", folder)) / "node_modules"


def node_modules() -> Path:
    return npm_packages("javascript", "@io-orkes/conductor-javascript@4.0.0", "cloudevents@10.0.0")


def biome() -> Path:
    """The linter of the console's scripts and style sheets."""
    return npm_packages("biome", "@biomejs/biome@2.6.12") / ".bin/biome"


def released_binary() -> Path:
    """The release that upgrades are tested from, built from the repository's history."""
    if ready := os.environ.get("DOWNBEAT_RELEASED_BINARY"):
        return Path(ready).resolve()

    def fill(folder: Path) -> None:
        source = folder / "source"
        source.mkdir()
        run("git", "archive", "--output", folder / "source.tar", RELEASE, cwd=PROJECT)
        run("tar", "--extract", "--file", folder / "source.tar", cwd=source)
        # The checkout's compiled dependencies are reused. A profile of their own gives the release's crates other file
        # names than the checkout's, which they would otherwise replace.
        settings = [f'build.build-dir="{PROJECT / os.environ.get("CARGO_TARGET_DIR", "target")}"']
        settings += [f"profile.dev.package.{crate.name}.codegen-units=99" for crate in (source / "crates").iterdir()]
        options = (f"--config={setting}" for setting in settings)
        run("cargo", "build", "--workspace", "--locked", "--target-dir", folder, *options, cwd=source)

    return cached("release", RELEASE, fill) / "debug/downbeat"


def fetch_all() -> None:
    for fetch in (jdk, kafka_jars, conductor_server_jar, conductor_client_jars, node_modules, biome, released_binary):
        fetch()
