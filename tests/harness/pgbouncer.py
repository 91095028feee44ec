"""PgBouncer in transaction mode."""

from collections.abc import Sequence

from harness.postgres import UNPRIVILEGED, Postgres, with_address
from harness.process import Server


class PgBouncer(Server):
    user = UNPRIVILEGED

    def __init__(self, postgres: Postgres, pool_size: int = 8) -> None:
        super().__init__()
        self.write("users", f'"postgres" "{postgres.password}"\n')
        # Round robin moves a client between server connections, which exposes any reliance on session state.
        self.write(
            "pgbouncer.ini",
            f"""[databases]
* = host=127.0.0.1 port={postgres.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {self.port}
unix_socket_dir =
auth_type = {"scram-sha-256" if postgres.password else "trust"}
auth_file = users
pool_mode = transaction
default_pool_size = {pool_size}
max_client_conn = 500
server_round_robin = 1
server_login_retry = 1
""",
        )

    def command(self) -> Sequence[object]:
        return ["pgbouncer", "pgbouncer.ini"]

    def url(self, database_url: str) -> str:
        return with_address(database_url, self.address)
