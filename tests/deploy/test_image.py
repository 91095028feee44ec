"""The Dockerfile, as far as it can be checked without a container engine."""

import json
import re
import tomllib

from harness import PROJECT, schedule
from harness.deployed import DEPLOY, container
from harness.node import binary
from harness.process import run


def test_hadolint_accepts_the_dockerfile():
    assert run("hadolint", DEPLOY / "Dockerfile") == ""


def test_the_image_is_built_with_the_workspace_rust_version():
    version = tomllib.loads((PROJECT / "Cargo.toml").read_text())["workspace"]["package"]["rust-version"]
    assert f"FROM rust:{version}-" in (DEPLOY / "Dockerfile").read_text()


def test_the_binary_needs_only_libraries_that_the_base_image_has():
    needed = set(re.findall(r"Shared library: \[(lib[\w+]+)", run("readelf", "--dynamic", binary())))
    assert {"libc"} <= needed <= {"libc", "libm", "libdl", "libpthread", "librt", "libgcc_s", "libstdc++"}


def test_the_image_command_fires_schedules_logs_json_and_stops_cleanly(stack, receiver):
    node = stack.enter_context(container({"DOWNBEAT_ADMIN_TOKEN": "image-admin-token-0123456789"}))
    node.apply(schedule("tick", url=receiver.url))
    receiver.wait_for(1)
    assert node.terminate() == 0
    assert (node.home / "downbeat.db").exists()
    assert [json.loads(line) for line in node.log.splitlines()]
