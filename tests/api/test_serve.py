"""`downbeat serve`: its settings, its start and stop, and its logs."""

import json
import re
import signal
import threading

import pytest

from harness import PROJECT, Reply, downbeat, eventually, reserve_port, schedule

YEARLY = "0 0 0 1 1 *"

# What is given as flags, as variables and in the file, and words that the error must hold.
BAD_SETTINGS = [
    (["--listen", "0.0.0.0:0"], {}, "", "DOWNBEAT_ADMIN_TOKEN"),
    (["--listen", "0.0.0.0:0", "--admin-token", "hunter2"], {}, "", "short enough to be guessed"),
    (["--lease", "4"], {}, "", "--lease: it must be a duration such as"),
    ([], {"DOWNBEAT_MAX_PENDING": "0"}, "", "DOWNBEAT_MAX_PENDING"),
    ([], {"DOWNBEAT_ADMIN_TOKEN": ""}, "", "not empty"),
    ([], {}, "leese = '4s'", 'did you mean "lease"'),
    ([], {}, "\nadmin-token = hunter2", "line 2"),
    ([], {}, "tokens.ci = 'hunter2'", "tokens.ci: it must be a table"),
    ([], {}, "tokens.ci = { value = 'hunter2' }", "no role"),
    ([], {}, "tokens.ci = { role = 'read', value = 'hunter2', prefixes = [] }", "no prefix"),
    ([], {}, "tokens.ci = { role = 'read', value = 'hunter2', prefix = 'a' }", 'did you mean "prefixes"'),
    (["--admin-token", "hunter2"], {}, "tokens.ci = { role = 'read', value = 'hunter2' }", "same value"),
    (["--secrets", "key = { value = 'hunter2' }"], {}, "", "no hosts"),
    (["--secrets", "key = { value = 'hunter2', hosts = ['a'], prefixes = [] }"], {}, "", "no prefix"),
    ([], {"DOWNBEAT_SECRETS": "key = { file = 'absent', hosts = ['a'] }"}, "", "key.file: the file cannot be read"),
    ([], {}, "limits.example = { rate = 5 }", "host:port"),
    (["--conductor-url", "http://me:hunter2@127.0.0.1:1"], {}, "", "without a user"),
    (["--conductor-secret", "hunter2"], {}, "", "--conductor-key"),
    (["--kafka-topics", "events"], {}, "", "--kafka-brokers"),
    (["--kafka-property", "hunter2"], {}, "", "KEY=VALUE"),
    (["--tls-key", "key.pem"], {}, "", "--tls-cert"),
]


def serve(folder, *flags, expect, env=None):
    return downbeat("serve", "--listen", "127.0.0.1:0", *flags, expect=expect, env=env, cwd=folder).stderr


def test_a_bad_setting_says_what_to_do_and_repeats_no_secret(tmp_path):
    for flags, env, text, words in BAD_SETTINGS:
        (tmp_path / "downbeat.toml").write_text(text)
        error = serve(tmp_path, "--config", "downbeat.toml", *flags, expect=2, env=env)
        assert words in error and "hunter2" not in error, error
    assert not (tmp_path / "downbeat.db").exists()
    env = {f"DOWNBEAT_{name}": "hunter2" for name in ("STORE", "ADMIN_TOKEN", "KAFKA_PROPERTY", "SECRETS")}
    assert "hunter2" not in downbeat("serve", "--help", env=env).stdout


def test_a_failed_start_gives_its_cause_and_repeats_no_secret(tmp_path, node):
    nobody = f"127.0.0.1:{reserve_port()}"
    (tmp_path / "bad.json").write_text(json.dumps(schedule("bad", "61 * * * *")))
    cases = [
        (["--store", f"postgres://me:hunter2@{nobody}/db"], "refused"),
        ([f"postgres://me:hunter2@{nobody}/db"], "--store"),
        (["--store", node.store], "in use by another"),
        (["--listen", node.address], "--listen"),
        (["--kafka-brokers", nobody, "--kafka-property", "sasl.pasword=hunter2"], "sasl.pasword"),
        (["--tls-cert", "bad.json", "--tls-key", "bad.json"], "--tls-cert"),
        (["bad.json"], "bad.json:1:"),
    ]
    for flags, words in cases:
        (line,) = serve(tmp_path, "--log-format", "json", *flags, expect=1).splitlines()
        assert words in json.loads(line)["message"] and "hunter2" not in line, line


def test_a_flag_beats_a_variable_which_beats_the_file(start_node):
    config = '\ufeffnode-name = "file"\r\nduplicate_window = "PT1H"\r\nmax-event-bytes = "100"\r\npaused = true\r\n'
    env = {"DOWNBEAT_CONFIG": "downbeat.toml", "DOWNBEAT_NODE_NAME": "variable", "DOWNBEAT_DUPLICATE_WINDOW": "2m"}
    node = start_node("--node-name", "flag", env=env | {"DOWNBEAT_PAUSED": ""}, files={"downbeat.toml": config})
    status = node.get("/api/v1/status")["node"]
    assert (status["name"], status["onHold"]) == ("flag", True)
    eventually(lambda: node.get("/api/v1/status")["node"]["duplicateWindowSeconds"] == 120, "the variable's window")
    assert node.http.post("/api/v1/events", content="x" * 101).status_code == 413
    (member,) = node.get("/api/v1/cluster")["nodes"]
    assert (member["name"], len(member["shards"])) == ("flag", 256)


def test_the_reference_lists_every_setting_and_route(node):
    reference = (PROJECT / "docs/reference.md").read_text()
    flags = set(re.findall(r"(?m)^ +(--[a-z-]+)", downbeat("serve", "--help").stdout))
    assert "--lease" in flags and not [flag for flag in flags if f"`{flag}`" not in reference]
    paths = node.get("/api/v1/openapi.json")["paths"]
    assert not [path for path in paths if f"{path.removeprefix('/api/v1')}`" not in reference]


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_it_applies_its_files_shows_runs_and_drains_before_it_exits(start_node, receiver, stop_signal):
    answer = threading.Event()
    slow = schedule("slow", YEARLY, receiver.on("/", Reply(until=answer)))
    node = start_node("schedules", "--drain", "2m", files={"schedules/slow.json": json.dumps(slow)})
    assert f"listening on {node.url}" in node.log
    run = node.post("/api/v1/schedules/slow/run")
    receiver.wait_for(1)
    node.child.send_signal(stop_signal)
    eventually(lambda: node.http.get("/ready").status_code == 503, "the probe to fail")
    assert node.get(f"/api/v1/runs/{run['id']}")["state"] == "pending"
    answer.set()
    assert node.child.wait(60) == 0
    assert f'run succeeded schedule="slow" run={run["id"]}' in node.log


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_users_text_stays_inside_its_log_line(start_node, receiver, log_format):
    node = start_node("--log-format", log_format, "--log-level", "debug")
    name, reason = "evil\u202e", "first\nFORGED \x1b[31m\x9b\x07\u2028"
    node.apply(schedule(name, YEARLY, target={"http": {"url": receiver.url, "completion": "callback"}}))
    run = node.post(f"/api/v1/schedules/{name}/run")
    token = receiver.wait_for(1)[0].headers["ce-callbacktoken"]
    node.post(f"/api/v1/runs/{run['id']}/complete", {"state": "failed", "reason": reason, "token": token})
    assert node.terminate() == 0
    lines = node.log.splitlines()
    assert all(line.isprintable() for line in lines)
    (line,) = (line for line in lines if "FORGED" in line)
    assert "run failed" in line
    if log_format == "json":
        (entry,) = (entry for entry in map(json.loads, lines) if entry["level"] == "WARN")
        assert (entry["schedule"], entry["run"], entry["reason"]) == (name, run["id"], reason)


@pytest.mark.parametrize("name", ["downbeat.db", ":memory:"])
def test_a_store_is_a_file_that_only_its_owner_can_read(start_node, name):
    node = start_node(store=name)
    assert [(node.home / f"{name}{end}").stat().st_mode & 0o777 for end in ("", "-wal", "-shm")] == [0o600] * 3
