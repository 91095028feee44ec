"""Runs what a file in deploy/ would run, as a plain process."""

import json
import re
from collections.abc import Mapping, Sequence

from harness.node import Node, binary
from harness.process import PROJECT

DEPLOY = PROJECT / "deploy"
INSTALLED_BINARY = "/usr/local/bin/downbeat"


def relocate(text: str, places: Mapping[str, object]) -> str:
    """Swaps a file's addresses and paths for the test's own, in one pass."""
    return re.sub("|".join(map(re.escape, places)), lambda found: str(places[found[0]]), text)


class DeployedNode(Node):
    """A node with exactly this command line and environment, except that it listens on a free loopback port."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        super().__init__(token=env.get("DOWNBEAT_ADMIN_TOKEN", ""))
        assert command[0] == INSTALLED_BINARY
        self.arguments = list(command[1:])
        self.env = {**env, "DOWNBEAT_LISTEN": self.address}

    def command(self) -> Sequence[object]:
        return [binary(), *self.arguments]


def container(env: Mapping[str, str]) -> DeployedNode:
    """The image's own command and variables, with `env` on top."""
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    command = [word for words in re.findall(r"(?m)^(?:ENTRYPOINT|CMD) (.*)", dockerfile) for word in json.loads(words)]
    return DeployedNode(command, {**dict(re.findall(r"(?m)^ENV (\w+)=(.*)", dockerfile)), **env})
