"""PostgreSQL sessions that hold a node up, or that look as a silent node's does."""

import contextlib
from collections.abc import Iterator

from harness import eventually, sql
from harness.postgres import connect


@contextlib.contextmanager
def blocked_at(database: str, table: str, role: str = "postgres") -> Iterator[int]:
    """The process id of a session of `role`, which is kept waiting for the table meanwhile."""
    waiting = """select pid from pg_locks join pg_stat_activity using (pid)
        where not granted and relation = %s::regclass and datname = current_database() and usename = %s"""
    with connect(database) as blocker, blocker.transaction():
        blocker.execute(f"lock table {table}")
        yield eventually(lambda: sql(database, waiting, table, role), f"a session to wait for {table}")[0][0]


def transaction_lock(database: str, schema: str = "downbeat") -> int:
    """The advisory lock that the transactions of a running node hold."""
    held = "select classid::bigint << 32 | objid::bigint from pg_locks where locktype = 'advisory' and pid = %s"
    with blocked_at(database, f"{schema}.inbox") as pid:
        [(key,)] = sql(database, held, pid)
    return int(key)


@contextlib.contextmanager
def stalled(database: str, statement: str) -> Iterator[int]:
    """The process id of a session that has sent a write with no Sync after it, which has no time-out."""
    with contextlib.closing(connect(database)) as silent:
        silent.execute("set application_name = downbeat")
        silent.pgconn.enter_pipeline_mode()
        silent.pgconn.send_query_params(statement.encode(), None)
        silent.pgconn.send_flush_request()
        silent.pgconn.flush()
        has_locks = "select 1 from pg_stat_activity where pid = %s and backend_xid is not null"
        eventually(lambda: sql(database, has_locks, silent.info.backend_pid), "the locks")
        yield silent.info.backend_pid
