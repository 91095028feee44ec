"""The scenarios of the Serverless Workflow conformance kit, read from its feature files."""

import base64
import json
import os
import re
import textwrap
from pathlib import Path

import pytest
import yaml

from harness import Node, Reply, document
from harness.flows import ended, run_now

STEP = re.compile(r'^ *(?:Given|When|Then|And) ([^\n]*?) *$(?:\n *"""yaml\n(.*?)\n *""")?', re.MULTILINE | re.DOTALL)
PETS = [{"id": number, "name": name, "status": "available"} for number, name in [(1, "Rex"), (2, "Tom")]]


def scenarios():
    for path in sorted(Path(os.environ["DOWNBEAT_SAMPLES"], "ctk").glob("*.feature")):
        for scenario in path.read_text().split("Scenario: ")[1:]:
            steps = [(words, textwrap.dedent(block)) for words, block in STEP.findall(scenario)]
            yield pytest.param(steps, id=f"{path.stem}: {scenario.splitlines()[0]}")


@pytest.fixture(scope="module")
def node():
    with Node() as shared:
        yield shared


@pytest.fixture
def stand_in(receiver):
    """Answers for the pet store and httpbin."""

    def operation(name, parameter, place):
        return {"get": {"operationId": name, "parameters": [{"name": parameter, "in": place, "required": True}]}}

    def login(request):
        pair = ":".join(request.path.split("/")[2:])
        return Reply(
            200 if request.headers.get("authorization") == f"Basic {base64.b64encode(pair.encode()).decode()}" else 401
        )

    paths = {
        "/pet/findByStatus": operation("findPetsByStatus", "status", "query"),
        "/pet/{petId}": operation("getPetById", "petId", "path"),
    }
    api = {"swagger": "2.0", "host": receiver.address, "basePath": "/v2", "schemes": ["http"], "paths": paths}
    receiver.on("/", Reply(404))
    receiver.on("/v2/swagger.json", Reply(body=api))
    receiver.on("/basic-auth/serverless-workflow/conformance-test", login)
    receiver.on(
        "/v2/pet/findByStatus",
        lambda request: Reply(body=PETS) if request.query == {"status": "available"} else Reply(400),
    )
    for pet in PETS:
        receiver.on(f"/v2/pet/{pet['id']}", Reply(body=pet))
    return receiver.url


def at(value, path):
    for name in path.split("."):
        value = value[name]
    return value


def check(run, words, expected):
    output, order = run["output"], [step["name"] for step in run["steps"]]
    quoted = re.findall("'(.*?)'", words)
    if words.startswith("the workflow should complete"):
        assert run["state"] == "succeeded", run["reason"]
        assert "with output" not in words or output == expected
    elif words.startswith("the workflow should fault"):
        assert run["state"] == "failed" and run["steps"][-1]["error"]
        assert "with error" not in words or run["steps"][-1]["error"] == expected
    elif words.startswith("the workflow output should have properties"):
        assert all(at(output, path) is not None for path in quoted)
    elif words.endswith("property with value:"):
        assert at(output, quoted[0]) == expected
    elif found := re.search(r"property containing (\d+) items", words):
        assert len(at(output, quoted[0])) == int(found[1])
    elif found := re.fullmatch(r"(\w+) should run (first|last)", words):
        assert order[0 if found[2] == "first" else -1] == found[1]
    elif found := re.fullmatch(r"(\w+) should run after (\w+)", words):
        assert order.index(found[1]) > order.index(found[2])
    else:
        pytest.fail(f"unknown step: {words}")


def test_the_whole_kit_is_read():
    assert len(list(scenarios())) == 21


@pytest.mark.xdist_group("conformance")
@pytest.mark.parametrize("steps", list(scenarios()))
def test_scenario(node, stand_in, steps):
    execution = steps.index(("the workflow is executed", ""))
    given, checks = dict(steps[:execution]), steps[execution + 1 :]
    text = re.sub(r"https://(petstore\.swagger\.io|httpbin\.org)", stand_in, given.pop("a workflow with definition:"))
    workflow_input = yaml.safe_load(given.pop("given the workflow input is:", "{}"))
    assert checks and not given
    name = "{namespace}.{name}".format(**yaml.safe_load(text)["document"])

    node.apply(text)
    node.apply(
        document("caller", None, target={"workflow": {"name": name}}, input=f"${{ {json.dumps(workflow_input)} }}")
    )
    run = ended(node, run_now(node, "test.caller"))

    for words, block in checks:
        check(run, words, yaml.safe_load(block))
