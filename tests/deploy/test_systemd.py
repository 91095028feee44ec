"""The unit: verified by systemd, then its command run as a plain process."""

import configparser
import shlex
import subprocess

from harness import schedule
from harness.deployed import DEPLOY, INSTALLED_BINARY, DeployedNode, relocate
from harness.node import binary

UNIT = DEPLOY / "systemd/downbeat.service"


def analyze(*arguments):
    return subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True, check=False)


def test_systemd_has_no_complaint(tmp_path):
    installed = tmp_path / UNIT.name
    installed.write_text(relocate(UNIT.read_text(), {INSTALLED_BINARY: binary()}))
    done = analyze("verify", installed)
    # An unknown key is only a warning, and warnings about the host's own units do not concern us.
    assert done.returncode == 0 and UNIT.name not in done.stderr, done.stderr


def test_systemd_rates_its_exposure_under_two_of_ten():
    done = analyze("security", "--offline=true", "--threshold=20", UNIT)
    assert done.returncode == 0, done.stdout + done.stderr


def test_its_command_keeps_schedules_over_a_restart(stack, receiver):
    unit = configparser.ConfigParser()
    unit.read(UNIT)
    node = stack.enter_context(DeployedNode(shlex.split(unit["Service"]["ExecStart"]), {}))
    node.apply(schedule("tick", url=receiver.url))
    assert node.terminate(timeout=unit["Service"].getint("TimeoutStopSec")) == 0
    before = len(receiver.requests())
    node.start()
    receiver.wait_for(before + 1)
