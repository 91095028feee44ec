"""Runs a command with DOWNBEAT_TEST_POSTGRES naming a temporary PostgreSQL server."""

import os
import subprocess
import sys

from harness.postgres import Postgres

if __name__ == "__main__":
    with Postgres() as server:
        sys.exit(subprocess.call(sys.argv[1:], env={**os.environ, "DOWNBEAT_TEST_POSTGRES": server.url()}))
