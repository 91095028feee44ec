"""The manifests: checked against Kubernetes' schemas, then the pod's settings run as plain processes."""

import httpx
import kubernetes_validate
import pytest
import yaml

from harness import schedule
from harness.deployed import DEPLOY, container

MANIFESTS = {item["kind"]: item for item in (yaml.safe_load(f.read_text()) for f in DEPLOY.glob("kubernetes/*.yaml"))}
POD = MANIFESTS["Deployment"]["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]


@pytest.mark.parametrize("kind", sorted(MANIFESTS))
def test_the_manifest_fits_its_schema(kind):
    assert kubernetes_validate.validate(MANIFESTS[kind], "1.34", strict=True) == "1.34"


def test_every_selector_and_port_finds_the_pod():
    labels = POD["metadata"]["labels"]
    assert MANIFESTS["Service"]["spec"]["selector"] == labels
    for kind in ("Deployment", "PodDisruptionBudget"):
        assert MANIFESTS[kind]["spec"]["selector"]["matchLabels"] == labels
    (port,) = CONTAINER["ports"]
    assert MANIFESTS["Service"]["spec"]["ports"][0]["targetPort"] == port["name"]
    assert f"DOWNBEAT_LISTEN=0.0.0.0:{port['containerPort']}\n" in (DEPLOY / "Dockerfile").read_text()


def pod(name, database):
    known = {"metadata.name": name, "store": database, "admin-token": "kubernetes-admin-token-0123456789"}
    env = {}
    for variable in CONTAINER["env"]:
        (source,) = variable["valueFrom"].values()
        env[variable["name"]] = known[source.get("key") or source["fieldPath"]]
    return container(env)


def test_a_pod_passes_its_probes_and_hands_over_within_its_grace(stack, database, receiver):
    old = stack.enter_context(pod("downbeat-old", database))
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        # The kubelet sends no token, and the pod's address as Host.
        url = old.url + CONTAINER[probe]["httpGet"]["path"]
        assert httpx.get(url, headers={"Host": "pod.example:8080"}, trust_env=False).status_code == 200
    old.apply(schedule("tick", url=receiver.url))
    receiver.wait_for(1)

    stack.enter_context(pod("downbeat-new", database))
    grace = POD["spec"]["terminationGracePeriodSeconds"] - CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert old.terminate(timeout=grace) == 0
    receiver.wait_for(len(receiver.requests()) + 3)
    receiver.check_slots("tick")
