"""A database that also holds other applications, other roles and other stores."""

import psycopg
import pytest

from cluster.nodes import Cluster
from cluster.sessions import stalled, transaction_lock
from harness import PgBouncer, downbeat, eventually, schedule, sql
from harness.postgres import as_role, connect, with_search_path
from stored.fixtures import FROZEN, restore

AWKWARD = "My \"odd\", {quoted} $1 'schema'"


@pytest.fixture
def role(database):
    """It can log in, and has been granted nothing."""
    name = f"role_{database.rpartition('/')[2]}"
    sql(database, f"create role {name} login")
    return name


def tables(database):
    """By schema."""
    own = "select schemaname, array_agg(tablename::text) from pg_tables where schemaname !~ '^(pg_|information_)'"
    return dict(sql(database, f"{own} group by 1"))


def names(node):
    return [listed["name"] for listed in node.items("/api/v1/schedules")]


def refusal(store, *flags):
    return downbeat("serve", "--listen", "127.0.0.1:0", "--store", store, *flags, expect=1).stderr


def first_release_in(database, schema="public"):
    """Fills the database with a store of format 1, and returns the names of its schedules."""
    stored = restore("1", database)
    if schema != "public":
        sql(database, f"alter schema public rename to {schema}; create schema public")
    return [listed["name"] for listed in stored["schedules"]]


def open_to(database, role):
    """The tables of which the role could read or change anything, if it got into their schema."""
    any_of = """select relname from pg_class join pg_namespace n on n.oid = relnamespace
        where relkind = 'r' and nspname !~ '^(pg_|information_)'
        and has_any_column_privilege(%s, pg_class.oid, 'select, insert, update')"""
    return [name for (name,) in sql(database, any_of, role)]


def test_a_new_store_keeps_to_its_schema_and_is_closed_to_other_roles(start_node, database, role):
    sql(database, "create table settings as select 'dark' as theme")
    for kind in ("tables", "schemas"):
        sql(database, f"alter default privileges grant all on {kind} to {role}, public")

    start_node(store=database).apply(schedule("job"))

    assert tables(database).keys() == {"public", "downbeat"} and tables(database)["public"] == ["settings"]
    assert sql(database, "table public.settings") == [("dark",)]
    assert not open_to(database, role)
    assert sql(database, "select has_schema_privilege(%s, 'downbeat', 'usage, create')", role) == [(False,)]
    assert "closed to this role" in refusal(as_role(database, role))


@pytest.mark.parametrize("schema", ["public", "elsewhere"])
def test_an_upgraded_store_loses_its_grants_and_leaves_other_tables_alone(start_node, database, role, schema):
    first_release_in(database, schema)
    sql(database, f"grant all on all tables in schema {schema} to {role} with grant option")
    sql(database, f"grant select (secret) on {schema}.settings to public")
    sql(database, f"alter default privileges grant all on tables to {role}")
    sql(database, f"create table {schema}.orders (id int)")

    start_node(*FROZEN, store=with_search_path(database, schema))

    assert open_to(database, role) == ["orders"]
    assert "orders" in tables(database)[schema]


def test_a_store_in_public_is_moved_once_by_nodes_that_start_together(start_cluster, database):
    expected = first_release_in(database)

    cluster = start_cluster(database, *FROZEN)

    assert all(names(node) == expected for node in cluster)
    assert tables(database)["public"] == ["downbeat_schema"]
    for schema in ("public", "downbeat"):
        assert sql(database, f"select version from {schema}.downbeat_schema order by 1 limit 3") == [(1,), (2,)]


@pytest.mark.parametrize("schema", [AWKWARD, "public"])
def test_a_store_that_was_upgraded_into_a_named_schema_is_found_without_the_name(start_node, database, schema):
    expected = first_release_in(database)

    for flags in (("--store-schema", schema), ()):
        assert names(start_node(*FROZEN, *flags, store=database)) == expected

    assert tables(database).keys() == {"public", schema} and "runs" in tables(database)[schema]


def test_a_store_elsewhere_stays_and_is_still_found(start_node, database):
    expected = first_release_in(database, "elsewhere")
    sql(database, f"alter database {database.rpartition('/')[2]} set search_path = public, elsewhere")
    assert "stays there" in refusal(database, "--store-schema", "other")

    for _ in range(2):
        assert names(start_node(*FROZEN, store=database)) == expected

    assert tables(database).keys() == {"elsewhere"}


def test_a_role_that_cannot_create_schemas_uses_one_that_was_made_for_it(start_node, database, role):
    store = as_role(database, role)
    remedy = f'CREATE SCHEMA "downbeat" AUTHORIZATION {role}'
    assert remedy in refusal(store)

    sql(database, remedy)

    start_node(store=store).apply(schedule("job"))
    assert tables(database).keys() == {"downbeat"}


@pytest.mark.parametrize("name", ["x" * 64, "pg_temp", "$user"])
def test_a_name_that_would_mean_another_schema_is_refused(database, name):
    assert "--store-schema cannot be" in refusal(database, "--store-schema", name)


def test_stores_in_several_schemas_do_not_meet_behind_one_pooler(stack, start_node, postgres, database, receiver):
    store = stack.enter_context(PgBouncer(postgres, pool_size=3)).url(database)
    flags = {"first": (), "second": ("--store-schema", "second"), "third": ("--store-schema", AWKWARD)}
    nodes = {name: start_node(*given, store=store, wait=False) for name, given in flags.items()}

    for name, node in nodes.items():
        Cluster([node]).wait_balanced()
        node.apply(schedule(name, url=receiver.url))

    for name, node in nodes.items():
        node.wait_for_runs(name)
        assert names(node) == [name] and {run["schedule"] for run in node.runs()} == {name}
    with psycopg.connect(store, autocommit=True, prepare_threshold=None) as other:
        assert {other.execute("show search_path").fetchone() for _ in range(10)} == {('"$user", public',)}


def test_a_search_path_that_begins_elsewhere_does_not_join_the_default_store(start_node, database):
    start_node(store=database).apply(schedule("production"))

    assert not names(start_node(store=with_search_path(database, "staging,public")))
    assert tables(database).keys() == {"downbeat", "staging"}


def test_a_search_path_that_begins_elsewhere_does_not_take_the_store_in_public(start_node, database):
    first_release_in(database)
    before, staging = tables(database), with_search_path(database, "staging,public")
    assert '--store-schema "staging" for a new store' in refusal(staging)

    for flags in (("--store-schema", "staging"), ()):
        assert not names(start_node(*flags, store=staging))

    assert tables(database)["public"] == before["public"]
    assert sql(database, "select version from public.downbeat_schema") == [(1,)]


def test_only_this_stores_stalled_sessions_are_ended(stack, start_node, postgres, database):
    store = stack.enter_context(PgBouncer(postgres)).url(database)
    start_node(store=store)
    neighbour = start_node("--store-schema", "neighbour", store=store)
    locks = [transaction_lock(database, schema) for schema in ("neighbour", "downbeat")]
    neighbour.terminate()
    sql(database, "create table orders (id int)")

    with connect(f"{store}?application_name=downbeat") as other, other.transaction():
        other.execute("insert into orders values (1)")
        with other.cursor().copy("copy orders from stdin") as copy:
            write = "insert into orders select 0 from pg_advisory_xact_lock_shared({})"
            theirs, ours = (stack.enter_context(stalled(database, write.format(lock))) for lock in locks)
            # The last of the three to stall.
            is_open = "select 1 from pg_stat_activity where pid = %s"
            eventually(lambda: not sql(database, is_open, ours), "the store's own session to be ended")
            assert sql(database, is_open, theirs)
            copy.write_row([2])

    assert sql(database, "select id from orders order by id") == [(1,), (2,)]
