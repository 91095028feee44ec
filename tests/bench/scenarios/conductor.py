"""Starting workflows on a real Conductor: from Downbeat, from its own scheduler, and with no scheduler at all."""

from concurrent.futures import ThreadPoolExecutor

from bench.figures import tally_burst
from bench.scenarios.bursts import daily_at, warm_up_and_fire
from bench.trial import STORES, Results, Trial
from bench.workloads import apply_all
from harness import Conductor, eventually, schedule
from harness.definitions import Json

OWN_SCHEDULER: dict[str, dict[str, object]] = {
    "conductor-scheduler": {},
    "conductor-scheduler-tuned": {
        "conductor.scheduler.pollingThreadCount": 4,
        "conductor.scheduler.pollBatchSize": 100,
        "conductor.scheduler.pollingInterval": 10,
    },
}


def starts(trial: Trial) -> Results:
    """SIZE schedules due at once start Conductor workflows; start-api calls Conductor directly, as the ceiling."""
    settings = OWN_SCHEDULER.get(trial.contestant, {"conductor.scheduler.enabled": "false"})
    conductor = trial.enter_context(Conductor(settings, jvm=()))
    node = trial.node("--conductor-url", conductor.api) if trial.contestant in STORES else None

    def start_request(group: str, number: int) -> Json:
        return {"name": group, "input": {"number": number}}

    def post_all(path: str, bodies: list[Json]) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda body: conductor.http.post(path, json=body).raise_for_status(), bodies))

    def load(group: str, count: int, due: int) -> None:
        conductor.define_workflow(group, ending=None)
        schedules = [
            schedule(f"{group}-{number}", daily_at(due)) | {"startWorkflowRequest": start_request(group, number)}
            for number in range(count)
        ]
        if node:
            apply_all(node, schedules)
        elif trial.contestant in OWN_SCHEDULER:
            post_all("/scheduler/schedules", schedules)

    def wait(group: str, count: int) -> None:
        if trial.contestant == "start-api":
            post_all("/workflow", [start_request(group, number) for number in range(count)])
        eventually(lambda: conductor.search(group, size=1)["totalHits"] >= count, f"{count} workflows", 900, pause=1)

    due = warm_up_and_fire(trial, load, wait, load_rate=50 if trial.contestant in OWN_SCHEDULER else 1000)
    arrivals = [(each["createTime"] / 1000, str(each["input"]["number"])) for each in conductor.workflows("timed")]
    trial.lateness = [at - due for at, _ in arrivals]
    result = tally_burst(arrivals, trial.size, due)
    if trial.contestant in OWN_SCHEDULER:
        result["beforeSlot"] = result.pop("early")  # it does not promise otherwise
    yield result
