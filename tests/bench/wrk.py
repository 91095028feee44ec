"""A steady load of POSTs, no two alike."""

import json
from pathlib import Path

from bench.trial import Result
from harness import Node
from harness.process import run

UNIQUE = "@"


def post_load(node: Node, path: str, body: object, content_type: str, connections: int, seconds: int) -> Result:
    """Each `UNIQUE` in the body becomes the number of the request. Only accepted requests count towards the rate."""
    template = node.write("wrk-body", json.dumps(body, separators=(",", ":")))
    load = ["--threads=1", f"--connections={connections}", f"--duration={seconds}s", "--timeout=30s"]
    script = Path(__file__).with_suffix(".lua")
    output = run("wrk", *load, f"--script={script}", node.url + path, "--", template, content_type)
    result: Result = json.loads(output.splitlines()[-1])
    assert result["accepted"], f"{path} accepted nothing:\n{output}"
    return result
