"""The OpenAPI document, checked against the running server by schemathesis."""

import subprocess

import jsonschema

from harness import cloud_event, document, schedule

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "unsupported_method",
]


def test_replies_fit_the_openapi_document(start_node, database, receiver, tmp_path):
    # Whatever definitions are generated, they can call nothing but the receiver.
    node = start_node("--allowed-hosts", receiver.address, store=database, token="contract-token")
    waits = {"on": {"all": [{"with": {"type": "ping"}}, {"with": {"type": "pong"}}]}}
    calendar = {"calendar": {"name": "closed", "dates": ["2040-01-02"]}}
    node.apply(schedule("known", "@daily", receiver.url), document("waits", waits), document("own", None), calendar)
    node.send(cloud_event("ping", id="known"), cloud_event("unheard"))
    run = node.post("/api/v1/schedules/test.own/run")
    # Real names take some requests past the 404.
    known = {"/api/v1/schedules/{name}": "known", "/api/v1/runs/{id}": run["id"], "/api/v1/events/{id}": "known"}
    config = "".join(
        f"[[operations]]\ninclude-path-regex = '^{path.replace('{', '.').replace('}', '.')}'\n"
        f'exclude-method = "DELETE"\nparameters = {{ "path.name" = "{value}", "path.id" = "{value}" }}\n'
        for path, value in known.items()
    )
    (tmp_path / "schemathesis.toml").write_text(config)
    command = ["schemathesis", "run", f"{node.url}/api/v1/openapi.json", "--header", f"X-Authorization: {node.token}"]
    command += ["--checks", ",".join(CHECKS), "--phases", "examples,coverage,fuzzing", "--max-examples", "5"]
    command += ["--seed", "1", "--suppress-health-check", "all", "--no-color", "--request-timeout", "60"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_served_schema_tells_good_definitions_from_bad(node):
    validator = jsonschema.Draft202012Validator(node.get("/api/v1/schema.json"))
    assert [validator.is_valid(schedule("a", overlap=policy)) for policy in ("skip", "never")] == [True, False]
