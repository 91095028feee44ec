"""What `cargo package` puts in the crates is enough to build a binary that works outside the checkout."""

import json
import os
import shutil
import subprocess
import tarfile

import pytest

from harness import PROJECT, Node


def cargo(*arguments, cwd=PROJECT):
    done = subprocess.run(["cargo", *map(str, arguments)], cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.timeout(1500)
def test_the_packaged_crates_build_a_binary_that_serves_the_quickstart(tmp_path, stack, monkeypatch):
    metadata = json.loads(cargo("metadata", "--format-version=1", "--no-deps"))
    cargo("package", "--workspace", "--locked", "--no-verify", "--allow-dirty", "--target-dir", tmp_path / "out")
    for crate in (tmp_path / "out/package").glob("*.crate"):
        with tarfile.open(crate) as archive:
            archive.extractall(tmp_path / "crates", filter="data")
    for file in (tmp_path / "crates").rglob("*"):
        file.touch()  # a package's files bear a fixed date, and would pass for already built
    # The crates are not on a registry, so each is pointed at the others' unpacked copies.
    crates = {package["name"]: f"crates/{package['name']}-{package['version']}" for package in metadata["packages"]}
    patches = "".join(f'{name} = {{ path = "{path}" }}\n' for name, path in crates.items() if name != "downbeat")
    profiles = "[profile" + (PROJECT / "Cargo.toml").read_text().split("[profile", 1)[1]
    workspace = '[workspace]\nmembers = ["crates/*"]\nresolver = "3"\n'
    (tmp_path / "Cargo.toml").write_text(f"{workspace}[patch.crates-io]\n{patches}{profiles}")
    shutil.copy(PROJECT / "Cargo.lock", tmp_path)
    # Dependencies come ready-built from the checkout's build folder; the binary goes elsewhere.
    monkeypatch.setenv("CARGO_BUILD_BUILD_DIR", metadata["build_directory"])
    cargo("build", "--workspace", "--offline", "--target-dir", tmp_path / "out", cwd=tmp_path)
    shutil.rmtree(tmp_path / "crates")
    monkeypatch.setenv("DOWNBEAT_BINARY", os.fspath(tmp_path / "out/debug/downbeat"))

    node = stack.enter_context(Node(shutil.copytree(PROJECT / "examples/quickstart", tmp_path / "quickstart")))

    assert node.wait_for_runs("")
    assert "heartbeat" in node.http.get("/schedules").raise_for_status().text
