"""Signed-out sessions, wrong tokens, and the secrets that a scoped token may use."""

import json
import select
import socket
from contextlib import ExitStack

import pytest

from harness import Proxy, document, eventually, http_target, schedule

ADMIN, TEAM = "admin-0123456789abcdef", "team-0123456789abcdef"
YEARLY = "0 0 0 1 1 *"
SOME_RUN = "01a2d6a0-de2f-7000-869c-3212eb8f76be"
CONFIG = f"""
tokens.team = {{ role = "admin", value = "{TEAM}", prefixes = ["a-", "test.a-"] }}

[secrets]
a-own = {{ value = "own-value", hosts = ["*"] }}
shared = {{ value = "shared-value", hosts = ["*"], prefixes = ["b-", "a-"] }}
theirs = {{ value = "their-value", hosts = ["*"], prefixes = ["b-"] }}
plain = {{ value = "plain-value", hosts = ["*"] }}
"""
# Each way to present a token: the request line, a header and the body.
GUESSES = [
    ("GET /api/v1/runs", "Authorization: Bearer wrong", ""),
    ("GET /api/v1/runs?strange", "Authorization: Bearer wrong", ""),
    ("GET /api/scheduler/schedules", "X-Authorization: wrong", ""),
    ("GET /login", "Authorization: Bearer wrong", ""),
    ("POST /login", "Content-Type: application/x-www-form-urlencoded", "token=wrong"),
    ("POST /api/token", "Accept: */*", '{"keySecret": "wrong"}'),
    ("POST /api/v1/events?access_token=wrong", "Accept: */*", ""),
    (f"POST /api/v1/runs/{SOME_RUN}/complete?token=wrong", "Accept: */*", '{"state": "failed"}'),
    (f"POST /api/v1/runs/{SOME_RUN}/complete", "Accept: */*", '{"state": "failed", "token": "wrong"}'),
]
# As many refusals as may wait at once.
MOST_WAITING = 256


@pytest.fixture
def start_signed_out(start_node):
    def start(**options):
        return start_node(env={"DOWNBEAT_ADMIN_TOKEN": ADMIN}, **options)

    return start


def sign_in(node):
    cookie = node.http.post("/login", data={"token": ADMIN}).headers["Set-Cookie"].split("; ")[0]
    node.http.cookies.clear()
    return {"Cookie": cookie}


def sign_out(node, session):
    assert node.http.post("/logout", headers=session).status_code == 303


def works(node, session):
    answers = [node.http.get(path, headers=session).status_code for path in ("/schedules", "/api/v1/schedules")]
    answers.append(node.http.post("/api/v1/release", headers=session).status_code)
    assert answers in ([200, 200, 204], [303, 401, 401])
    return answers[0] == 200


def test_a_copied_cookie_ends_with_its_session_on_every_node(start_signed_out, store):
    nodes = [start_signed_out(store=store) for _ in range(2 if str(store).startswith("postgres") else 1)]
    copied, other = sign_in(nodes[0]), sign_in(nodes[0])
    assert all(works(node, copied) for node in nodes)
    for _ in range(2):
        sign_out(nodes[0], copied)
        assert [(works(node, copied), works(node, other)) for node in nodes] == [(False, True)] * len(nodes)
        nodes[-1].restart()
        assert (works(nodes[-1], copied), works(nodes[-1], other)) == (False, True)


def test_no_session_comes_back_when_the_list_of_ended_ones_is_full(start_signed_out, store):
    node = start_signed_out(store=store)
    oldest, ended = sign_in(node), []
    for _ in range(1005):
        ended.append(sign_in(node))
        sign_out(node, ended[-1])
    assert not any(works(node, session) for session in [oldest, *ended[:10], ended[-1]])
    assert works(node, sign_in(node))


def test_while_the_store_is_away_no_session_counts_or_seems_to_end(stack, start_signed_out, postgres, database):
    proxy = stack.enter_context(Proxy(postgres.port))
    node = start_signed_out(store=proxy.url(database))
    session = sign_in(node)
    proxy.cut()
    assert node.http.get("/api/v1/status", headers=session).status_code == 503
    assert node.http.post("/logout", headers=session).status_code == 503
    proxy.heal()
    eventually(lambda: node.http.get("/schedules", headers=session).status_code == 200, "the session to count again")


def send(node, stack, line, header, body):
    client = stack.enter_context(socket.create_connection(("127.0.0.1", node.port), timeout=60))
    client.sendall(
        f"{line} HTTP/1.1\r\nHost: localhost\r\n{header}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return client


def status(client):
    return int(client.recv(12).split()[1])


def test_wrong_tokens_wait_on_every_route_and_right_ones_do_not(start_node, receiver):
    node = start_node(token=ADMIN)
    node.apply(schedule("called", YEARLY, target=http_target(receiver.url, completion="callback")))

    def overtaken():
        run = node.post("/api/v1/schedules/called/run")["id"]
        start = eventually(lambda: [start for start in receiver.requests() if start.run_id == run], "the start")[0]
        callback = f"Authorization: Bearer {start.headers['ce-callbacktoken']}"
        with ExitStack() as stack:
            # These use up the refusals that cost no wait.
            flood = [send(node, stack, *GUESSES[0]) for _ in range(100)]
            eventually(lambda: len(select.select(flood, [], [], 0)[0]) > 10, "a refusal that had to wait")
            wrong = [send(node, stack, *guess) for guess in GUESSES]
            right = [
                send(node, stack, "GET /api/v1/runs", f"Authorization: Bearer {ADMIN}", ""),
                send(node, stack, "POST /api/token", "Accept: */*", json.dumps({"keySecret": ADMIN})),
                send(node, stack, f"POST /api/v1/runs/{run}/complete", callback, '{"state": "failed"}'),
            ]
            assert [status(client) for client in right] == [200] * 3
            # A round trip more, in which any that was not held back would be answered.
            node.items("/api/v1/runs")
            none_answered = not select.select(wrong, [], [], 0)[0]
            assert [status(client) for client in wrong] == [401, 401, 401, 200, 403, 401, 401, 401, 401]
        return none_answered

    # A busy machine may take as long over the right ones as the wrong ones wait.
    eventually(overtaken, "the right tokens to overtake every wrong one")


def test_only_so_many_wrong_tokens_wait(start_node, stack):
    node = start_node(token=ADMIN)
    flood = [send(node, stack, *GUESSES[0]) for _ in range(MOST_WAITING * 2)]
    assert node.items("/api/v1/schedules") == []
    assert {status(client) for client in flood} == {401, 429}


def test_a_short_token_is_pointed_out(start_node):
    assert "can be guessed" in start_node(token="hunter2").log
    assert "can be guessed" not in start_node(token=ADMIN).log


def test_a_scoped_token_uses_only_its_own_secrets(start_node, store, receiver):
    node = start_node("--config", "downbeat.toml", files={"downbeat.toml": CONFIG}, token=ADMIN, store=store)

    def in_header(secret, name="a-hook"):
        return schedule(name, YEARLY, target=http_target(receiver.url, headers={"X-Key": {"secret": secret}}))

    node.apply(in_header("theirs", "a-granted"))
    node.http.headers["Authorization"] = f"Bearer {TEAM}"
    for secret, allowed in {"a-own": True, "shared": True, "theirs": False, "plain": False, "absent": False}.items():
        uses = {"use": {"secrets": [secret]}}
        # Another schedule could run the tasks of the last, although its own target is elsewhere.
        definitions = [
            in_header(secret),
            document("a-flow", None) | uses,
            document("a-aside", None, receiver.url) | uses,
        ]
        for text in map(json.dumps, definitions):
            escaped = text.replace("secret", "\\u0073ecret")
            for reply in (node.http.post("/api/v1/apply", content=body) for body in (text, escaped)):
                assert reply.status_code == (200 if allowed else 403), reply.text
            assert ("out of reach" not in node.http.post("/editor", data={"source": text}).text) == allowed
        reply = node.scheduler.request("POST", "/schedules", in_header(secret))
        assert reply.status_code == (200 if allowed else 403) and (allowed or secret in reply.json()["message"])

    # A save without a block keeps the stored one.
    assert node.scheduler.request("POST", "/schedules", schedule("a-granted")).status_code == 403
    node.post("/api/v1/schedules/a-hook/run")
    assert receiver.wait_for(1)[0].headers["x-key"] == "shared-value"
