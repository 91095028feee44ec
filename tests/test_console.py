"""The console, in Chromium. The viewer is in Tokyo, nine hours ahead of UTC all year."""

import re
from datetime import UTC, datetime, timedelta
from urllib.parse import quote
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from harness import Reply, cloud_event, document, eventually, schedule

TOKYO = ZoneInfo("Asia/Tokyo")
YEARLY = "0 0 9 29 2 *"
MARKUP = "<img src=x onerror=alert(1)>\"'</textarea></title>&amp;/%2F?#"
TOKENS = """
[tokens.viewer]
value = "viewer-0123456789abcdef"
role = "read"

[tokens.billing-team]
value = "billing-0123456789abcdef"
role = "admin"
prefixes = ["billing."]
"""

expect.set_options(timeout=30_000)


@pytest.fixture
def page(browser):
    """Fails its test on a script error, a dialog, or anything that the content security policy had to block."""
    faults = []
    with browser.new_context(timezone_id=TOKYO.key) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        yield page
    assert not faults


def press(page, *buttons):
    for name in buttons:
        page.get_by_role("button", name=name, exact=True).click()
        page.wait_for_load_state()


def field_value(time):
    return time.astimezone(TOKYO).strftime("%Y-%m-%dT%H:%M")


def explain(page, time):
    page.get_by_label("What happened at").fill(field_value(time))
    with page.expect_navigation():
        press(page, "Explain")
    return page.locator("#explanation")


def join(name, url):
    halves = [{"with": {"type": kind}, "correlate": {"order": {"from": ".data.order"}}} for kind in ("paid", "packed")]
    return schedule(name, None, url, schedule={"on": {"all": halves}})


def sign_in(page, token):
    page.get_by_label("Access token").fill(token)
    press(page, "Sign in")


def test_the_overview_leads_from_a_failure_to_its_reason_and_a_retry(start_node, store, receiver, page):
    node = start_node(store=store)
    refusing, down = receiver.on("/refuses", Reply(400), Reply(204)), receiver.on("/down", Reply(503))
    node.apply(schedule("invoices", YEARLY, refusing), schedule("exports", YEARLY, down))
    node.apply(schedule("hourly", "0 0 * * * *", receiver.url))
    for name in ("invoices", "hourly", "exports"):
        node.post(f"/api/v1/schedules/{name}/run")
    node.wait_for_runs("invoices", "failed")
    node.wait_for_runs("hourly")
    eventually(lambda: node.runs("exports")[0]["attempts"])

    page.goto(node.url)
    rows = page.locator("#attention tbody tr")
    expect(rows).to_have_count(2)
    expect(rows.filter(has_text="exports")).to_contain_text(re.compile("retrying.*503", re.S))
    expect(page.locator("#load")).to_contain_text(re.compile("2[34] slots, up to 1 an hour"))
    assert page.locator("#load rect.front").count() >= 23
    expect(page.locator("#lateness rect.front").first).to_be_visible()

    rows.get_by_role("link", name="invoices").click()
    expect(page.locator(".findings")).to_contain_text(re.compile("The last run failed.*400", re.S))
    slot = datetime.fromisoformat(node.runs("invoices")[0]["scheduledAt"])
    explain(page, slot).get_by_role("link", name="See the run").click()
    expect(page.locator("#attempts")).to_contain_text("400")
    press(page, "Retry")
    expect(page.locator("h1")).to_contain_text("succeeded")

    page.goto(node.url)
    expect(rows.filter(has_text="invoices")).to_contain_text("recovered")
    rows.filter(has_text="exports").get_by_role("link").last.click()
    press(page, "Cancel run")
    expect(page.locator("h1")).to_contain_text("cancelled")


def test_a_schedule_is_paused_resumed_run_backfilled_and_deleted(node, receiver, page):
    hour = (datetime.now(UTC) + timedelta(hours=12)).replace(minute=0, second=0, microsecond=0)
    node.apply(schedule("daily", f"0 0 {hour.hour} * * *", receiver.url))
    page.goto(f"{node.url}/schedules/daily")
    cells = page.locator("#next tbody tr").first.locator("td")
    expect(cells).to_contain_text([f"{hour:%H:%M:%S}", f"{hour.astimezone(TOKYO):%H:%M:%S}"])

    press(page, "Pause")
    page.get_by_label("Reason").fill("the warehouse is being moved")
    press(page, "Pause schedule")
    expect(page.locator(".findings")).to_contain_text(re.compile("Paused by local.*warehouse", re.S))
    press(page, "Resume")
    expect(page.locator(".findings")).to_contain_text("It has not run yet")
    assert not node.schedule("daily")["paused"]

    press(page, "Backfill")
    page.get_by_label("From").fill(field_value(hour - timedelta(days=3)))
    page.get_by_label("To", exact=True).fill(field_value(hour - timedelta(days=2)))
    press(page, "Start backfill")
    expect(page.locator("main")).to_contain_text("A backfill of 2 slots was started")
    assert sorted(start.slot for start in receiver.wait_for(2)) == [hour.timestamp() - 86400 * n for n in (3, 2)]

    press(page, "Run now", "Start a run")
    expect(page.locator("h1")).to_contain_text("succeeded")
    page.locator("h1 a").click()
    expect(page.locator(".strip a")).to_have_count(3)

    press(page, "Switch to UTC")
    expect(cells.last).to_contain_text(f"{hour:%H:%M:%S}")
    press(page, "Delete", "Delete schedule")
    expect(page.locator("main")).to_contain_text("No schedule matches")


def test_downtime_a_pause_and_a_hold_are_each_explained(start_node, receiver, page):
    """The clock moves on between restarts: two days down, one paused, one on hold."""
    day = timedelta(days=1)
    first = (datetime.now(UTC) + day / 2).replace(minute=0, second=0, microsecond=0)
    node = start_node(clock_offset=0)

    def move_to(days):
        node.kill()
        node.set_clock(days * 86400)
        node.start()

    node.apply(schedule("daily", f"0 0 {first.hour} * * *", receiver.url))
    move_to(2)
    node.wait_for_runs("daily", "missed")
    page.goto(node.url)
    expect(page.locator(".figures div").last).to_have_text(re.compile(r"Slots missed in 24 h\s*2$"))
    node.post("/api/v1/schedules/daily/pause", {"reason": "stocktaking"})
    move_to(3)
    node.post("/api/v1/schedules/daily/resume")
    node.post("/api/v1/hold")
    move_to(4)

    page.goto(node.url)
    expect(page.locator(".findings")).to_contain_text("Every start is on hold")
    page.locator("#attention tr", has_text="overdue").get_by_role("link").click()
    answers = {
        -1: "did not exist yet",
        0.5: "no slot in that minute",
        1: "was missed.*downtime",
        2: "paused at that time, by local.*Stocktaking",
        3: "No node has recorded",
        4: "still to come",
    }
    for days, answer in answers.items():
        expect(explain(page, first + days * day)).to_contain_text(re.compile(answer, re.S))


def test_the_editor_checks_while_typing_and_replaces_nothing_unseen(node, receiver, page):
    def text(cron):
        target = f"downbeat:\n  target: {{http: {{url: '{receiver.url}'}}}}\n"
        return f"name: report\ncronExpression: '{cron}'\nzoneId: UTC\nstartWorkflowRequest: {{name: r}}\n{target}"

    page.goto(f"{node.url}/editor")
    source, verdict = page.get_by_label("Definition"), page.locator("#verdict")
    expect(verdict).to_contain_text("will be created")
    source.fill(text("0 0 25 * * *"))
    verdict.get_by_role("button", name="Line 2").click()
    assert source.evaluate("area => area.value.slice(0, area.selectionStart).split('\\n').length") == 2
    with page.expect_navigation():
        press(page, "Save")
    expect(source).to_have_value(text("0 0 25 * * *"))

    source.fill(text("0 15 6 29 2 *"))
    expect(verdict.locator("tbody tr").first.locator("td")).to_contain_text(["06:15:00", "15:15:00"])
    assert node.items("/api/v1/schedules") == []
    source.press("Control+Enter")
    expect(page.locator("#source")).to_contain_text("0 15 6 29 2 *")
    assert node.schedule("report")["source"] == text("0 15 6 29 2 *")

    page.get_by_role("link", name="Edit").click()
    page.wait_for_url("**/editor?name=report")
    expect(verdict).to_contain_text("no change")
    node.apply(text("0 20 6 29 2 *"))
    source.fill(text("0 30 6 29 2 *"))
    press(page, "Save")
    expect(verdict).to_contain_text("Not saved")
    expect(verdict.locator(".removed")).to_contain_text("0 20 6")
    press(page, "Save")
    expect(page.locator("#source")).to_contain_text("0 30 6 29 2 *")


def test_an_event_is_followed_from_waiting_to_its_run(node, receiver, page):
    node.send(cloud_event("packed", {"order": 17}, id="too-early"))
    eventually(lambda: node.items("/api/v1/set-aside"), "the unmatched event")
    node.apply(join("ship", receiver.url))
    node.send(cloud_event("paid", {"order": 17}, id="payment-17"))
    page.goto(f"{node.url}/events")
    expect(page.locator("#waiting tbody tr")).to_contain_text(re.compile("ship.*order=17.*packed", re.S))

    press(page, "Replay")
    expect(page.locator("#aside tbody tr")).to_contain_text(re.compile("too-early.*replayed", re.S))
    node.wait_for_runs("ship")
    page.get_by_label("Event id").fill("payment-17")
    press(page, "Trace")
    page.locator("#trace").get_by_role("link", name="See the run").click()
    expect(page.locator("main")).to_contain_text('"id": "payment-17"')


def test_schedules_are_searched_and_paged_by_keyboard(node, receiver, page):
    node.apply(*(schedule(f"job-{number:02}", YEARLY, receiver.url) for number in range(60)))
    page.goto(node.url)
    page.keyboard.type("gs")
    page.wait_for_url("**/schedules")
    expect(page.locator("tbody tr")).to_have_count(50)
    page.get_by_role("link", name="Next page").press("Enter")
    expect(page.locator("tbody tr")).to_have_count(10)

    page.wait_for_load_state()
    page.keyboard.type("/B-4\n")
    page.wait_for_url("**q=B-4")
    page.keyboard.type("jjjk\n")
    page.wait_for_url("**/job-41")

    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.type("\nby keyboard\n")
    expect(page.locator(".findings")).to_contain_text("By keyboard")


def test_a_large_store_is_estimated_from_a_sample(node, receiver, page):
    """Half are paused, and the rest have 20 slots each, at times too varied to count them all."""
    hours = ",".join(str((datetime.now(UTC).hour + ahead) % 24) for ahead in range(2, 22))
    crons = (f"{n % 60} {n // 60 % 60} {hours} * * *" for n in range(5000))
    node.apply(*(schedule(f"job-{n}", cron, receiver.url) | {"paused": n % 2 == 0} for n, cron in enumerate(crons)))
    page.goto(node.url)
    expect(page.locator(".figures dd").first).to_have_text("5,000")
    about = re.search(r"About ([\d,]+) slots.*estimated", page.locator("#load").inner_text())
    assert about and int(about[1].replace(",", "")) == pytest.approx(2500 * 20, rel=0.1)


def test_markup_stays_text_and_no_page_scrolls_sideways_on_a_phone(node, receiver, page):
    name, long = MARKUP + "x" * 120, "y" * 300
    path = f"/schedules/{quote(name, safe='')}"
    error = {"type": "https://example.com/error", "status": 500, "detail": MARKUP + long}
    steps = [{"keep": {"set": {"text": MARKUP + long}}}, {"stop": {"raise": {"error": error}}}]
    node.apply(
        schedule(name, YEARLY, receiver.url), join(f"{MARKUP}join", receiver.url), document("steps", None, do=steps)
    )
    node.post(f"/api/v1{path}/run")
    node.post(f"/api/v1{path}/pause", {"reason": MARKUP + long})
    node.post("/api/v1/schedules/test.steps/run")
    node.send(cloud_event("paid", {"order": MARKUP + long}, id=MARKUP), cloud_event(MARKUP, MARKUP, id=MARKUP))
    failed = node.wait_for_runs("test.steps", "failed")[0]

    page.set_viewport_size({"width": 360, "height": 740})
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    asked = quote(MARKUP, safe="")
    pages = ["/", "/schedules", path, "/schedules/test.steps", "/runs", f"/runs/{failed['id']}", "/events"]
    pages += [f"/events?id={asked}", f"/editor?name={quote(name, safe='')}", f"/schedules/{asked}", "/nodes"]
    for address in pages:
        reply = page.goto(node.url + address)
        assert "default-src 'none'" in reply.headers["content-security-policy"], address
        assert address == "/nodes" or "<img src=x onerror=alert(1)>" in page.locator("main").inner_text(), address
        assert page.locator("main img").count() == 0, address
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, address
        clipped = "cards => cards.filter(card => card.scrollWidth > card.clientWidth + 1).map(card => card.innerText)"
        assert page.locator(".card").evaluate_all(clipped) == [], address
    assert all(url.startswith(node.url) for url in requested)


def test_signing_in_gives_a_tokens_role_and_scope(start_node, receiver, page):
    node = start_node("--config", "tokens.toml", files={"tokens.toml": TOKENS}, token="admin-0123456789abcdef")
    refusing = receiver.on("/refuses", Reply(400))
    node.apply(
        schedule("billing.daily", YEARLY, refusing),
        schedule("secret.daily", YEARLY, refusing),
        join("secret.join", refusing),
    )
    node.send(cloud_event("paid", {"order": 1}, id="payment"))
    for name in ("billing.daily", "secret.daily"):
        node.post(f"/api/v1/schedules/{name}/run")
        run = node.wait_for_runs(name, "failed")[0]

    page.goto(f"{node.url}/schedules/secret.daily")
    sign_in(page, "a guess")
    expect(page.get_by_role("alert")).to_contain_text("not a token")
    sign_in(page, "viewer-0123456789abcdef")
    expect(page.locator("h1")).to_have_text("secret.daily")
    expect(page.get_by_role("button", name="Pause")).to_have_count(0)
    actions = [
        f"/schedules/secret.daily/{action}" for action in ("pause", "resume", "run", "backfill", "stop", "delete")
    ]
    actions += [f"/runs/{run['id']}/retry", f"/runs/{run['id']}/cancel", "/editor", "/editor/check", "/events/1/replay"]
    form = {"from": "2020-01-01T00:00", "to": "2020-01-02T00:00", "replay": run["id"], "source": ""}

    def attempt(action):
        return page.request.post(node.url + action, form={"reason": "x"} if "pause" in action else form).status

    assert set(map(attempt, actions)) == {403}
    assert page.request.get(f"{node.url}/editor").status == 403

    press(page, "Sign out")
    page.goto(f"{node.url}/login?next=//{receiver.address}/")
    sign_in(page, "billing-0123456789abcdef")
    expect(page).to_have_url(f"{node.url}/")
    expect(page.locator("#attention")).to_contain_text("billing.daily")
    for address in ("/", "/schedules", "/runs", "/events", "/events?id=payment", "/nodes"):
        assert "secret" not in page.request.get(node.url + address).text(), address
    for address in ("/schedules/secret.daily", f"/runs/{run['id']}", "/editor?name=secret.daily"):
        assert page.request.get(node.url + address).status in (403, 404), address
    assert list(map(attempt, actions[:8])) == [403] * 6 + [404] * 2
    other = node.schedule("secret.daily")["source"]
    assert "out of reach" in page.request.post(f"{node.url}/editor", form={"source": other}).text()


@pytest.mark.parametrize("token", ["", "admin-0123456789abcdef"], ids=["open", "signed in"])
def test_another_site_may_link_to_the_console_but_not_use_it(start_node, receiver, page, token):
    node = start_node(token=token)
    node.apply(schedule("daily", YEARLY, receiver.url))
    if token:
        page.goto(node.url)
        sign_in(page, token)
        expect(page.locator(".figures")).to_be_visible()
    actions = ("/schedules/daily/pause", "/login", "/logout")
    fields = f"<input name=token value='{token}'>"
    html = "".join(
        f"<form method=post action='{node.url}{path}'>{fields}<button>{path}</button></form>" for path in actions
    )
    html += f"<a href='{node.url}/schedules/daily'>link</a>"
    # Another port of the same host is sent the cookie, so only the check of the origin stands in its way.
    other = receiver.on("/other", Reply(body=html.encode(), headers={"Content-Type": "text/html"}))

    for action in actions:
        page.goto(other)
        press(page, action)
        expect(page.get_by_role("alert")).to_contain_text("another site")
    assert not node.schedule("daily")["paused"]
    page.goto(other.replace("127.0.0.1", "localhost"))
    page.get_by_role("link").click()
    if token:
        page.get_by_role("link", name="Continue").click()
    expect(page.locator("h1")).to_have_text("daily")
    page.get_by_role("link", name="Edit").click()
    expect(page.locator("#verdict h2")).to_have_text("daily")
