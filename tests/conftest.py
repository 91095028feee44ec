"""The fixtures that every end-to-end test can ask for."""

import contextlib
import os
import shutil
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest
from playwright.sync_api import Browser, Page, sync_playwright

pytest.register_assert_rewrite("harness")

from harness import Conductor, Kafka, Node, Postgres, Receiver, Server  # noqa: E402

collect_ignore = [] if "DOWNBEAT_SAMPLES" in os.environ else ["samples"]
SLOW_TO_START = ("conductor", "kafka", "browser")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    """Tests that share a slow server go to one worker, so that it starts once."""
    for item in items:
        shared = [name for name in SLOW_TO_START if name in item.fixturenames]
        if shared and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(shared[0]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """A failure shows the end of each server's log."""
    report = yield
    if report.failed:
        for server in Server.in_use:
            report.sections.append((str(server), server.log_tail(80 if isinstance(server, Node) else 10)))
    return report


@pytest.fixture
def stack() -> Iterator[contextlib.ExitStack]:
    """`stack.enter_context(Postgres(tls=True))` gives a test a server of its own, and its log if the test fails."""
    with contextlib.ExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def start_node(stack: contextlib.ExitStack) -> Callable[..., Node]:
    """Takes the arguments of `Node`, and `wait=False` to return before the node is ready."""

    def start(*arguments: object, wait: bool = True, **options: Any) -> Node:
        node = Node(*arguments, **options)
        stack.callback(node.close)
        return node.start(wait)

    return start


@pytest.fixture
def node(start_node: Callable[..., Node]) -> Node:
    """One ready node on SQLite."""
    return start_node()


@pytest.fixture
def receiver() -> Iterator[Receiver]:
    with Receiver() as server:
        yield server


@pytest.fixture(scope="session")
def postgres() -> Iterator[Postgres]:
    """Shared: a test that stops or restarts PostgreSQL starts its own."""
    with Postgres() as server:
        yield server


@pytest.fixture
def database(postgres: Postgres) -> Iterator[str]:
    """The URL of an empty database."""
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture(params=["sqlite", "postgres"])
def store(request: pytest.FixtureRequest, tmp_path: Path) -> str:
    """Runs the test once on each kind of store: `start_node(store=store)`."""
    return request.getfixturevalue("database") if request.param == "postgres" else str(tmp_path / "downbeat.db")


@pytest.fixture(scope="session")
def kafka() -> Iterator[Kafka]:
    with Kafka() as server:
        yield server


@pytest.fixture(scope="session")
def conductor() -> Iterator[Conductor]:
    with Conductor() as server:
        yield server


@pytest.fixture(scope="session")
def samples() -> Path:
    """Other projects' sample files, for the checks in tests/samples."""
    return Path(os.environ["DOWNBEAT_SAMPLES"])


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    with browser.new_context() as context:
        yield context.new_page()
