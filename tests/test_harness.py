"""The fault injectors and the slot check must really do their jobs, or the tests built on them could not fail."""

import httpx
import pytest

from harness import Proxy, Reply, eventually
from harness.process import http_client


def test_a_lost_reply_reaches_the_server_but_not_the_client(stack, receiver):
    proxy = stack.enter_context(Proxy(receiver.port))
    proxy.lose_replies(1, to=b"POST /start")
    assert httpx.get(proxy.url(receiver.url), trust_env=False).status_code == 200
    with pytest.raises(httpx.TransportError):
        httpx.post(proxy.url(receiver.url + "/start"), trust_env=False)
    assert (len(receiver.requests("/start")), proxy.replies_lost) == (1, 1)
    assert httpx.post(proxy.url(receiver.url + "/start"), trust_env=False).status_code == 200


@pytest.mark.parametrize(("fault", "error"), [(Proxy.cut, httpx.TransportError), (Proxy.black_hole, httpx.ReadTimeout)])
def test_a_broken_proxy_passes_nothing_until_healed(stack, receiver, fault, error):
    proxy = stack.enter_context(Proxy(receiver.port))
    client = stack.enter_context(http_client(proxy.url(receiver.url)))
    client.get("/before")
    fault(proxy)
    with pytest.raises(error):
        client.get("/during", timeout=httpx.Timeout(60, read=0.3))
    assert not receiver.requests("/during")
    proxy.heal()
    assert client.get("/after").status_code == 200


def test_replies_come_in_turn_and_the_last_repeats(receiver):
    url = receiver.on("/flaky", Reply(503), lambda request: Reply(body=request.json))
    replies = [httpx.post(url, json=[n], trust_env=False) for n in range(3)]
    assert [(reply.status_code, reply.text) for reply in replies] == [(503, ""), (200, "[1]"), (200, "[2]")]


@pytest.mark.parametrize(
    ("slot", "complaint"),
    [("2020-01-01T00:00:00Z", "several runs"), ("2020-01-01T00:00:02Z", "apart"), ("2999-01-01T00:00:00Z", "early")],
)
def test_the_slot_check_notices_a_broken_promise(receiver, slot, complaint):
    def start(run_id, time):
        httpx.post(receiver.url, headers={"ce-id": run_id, "ce-subject": "tick", "ce-time": time}, trust_env=False)

    start("first", "2020-01-01T00:00:00Z")
    start("first", "2020-01-01T00:00:00Z")
    assert len(receiver.check_slots("tick")) == 1
    start("second", slot)
    with pytest.raises(AssertionError, match=complaint):
        receiver.check_slots("tick")


def test_waiting_gives_up_and_says_what_for():
    with pytest.raises(AssertionError, match="rain"):
        eventually(lambda: False, "rain", timeout=0.1)
