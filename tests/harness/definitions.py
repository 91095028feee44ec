"""The smallest valid schedule, document and event, for tests to vary."""

import uuid
from typing import Any

Json = dict[str, Any]


def http_target(url: str, **options: Any) -> Json:
    return {"http": {"url": url, **options}}


def schedule(name: str, cron: str | None = "* * * * * *", url: str = "", **options: Any) -> Json:
    """A Conductor schedule that starts the workflow of the same name, or POSTs to `url`.

    Keywords go into its `downbeat` block. Add Conductor's own fields with `|`.
    """
    block = _block(url, options)
    fields = {"name": name, "cronExpression": cron, "startWorkflowRequest": {"name": name}, "downbeat": block}
    return {key: value for key, value in fields.items() if value}


def document(name: str, trigger: Json | None, url: str = "", do: list[Json] | None = None, **options: Any) -> Json:
    """The Serverless Workflow document `test.NAME`, which runs `do`, or POSTs to `url`.

    `trigger` is its `schedule`, and keywords go into its `downbeat` block.
    """
    header: Json = {"dsl": "1.0.3", "namespace": "test", "name": name, "version": "1.0.0"}
    if block := _block(url, options):
        header["metadata"] = {"downbeat": block}
    fields = {"document": header, "schedule": trigger, "do": do or [{"finish": {"set": {"finished": True}}}]}
    return {key: value for key, value in fields.items() if value}


def cloud_event(kind: str, data: Any = None, **attributes: Any) -> Json:
    """In structured form, with a new id unless one is given."""
    event = {"specversion": "1.0", "id": str(uuid.uuid4()), "source": "/tests", "type": kind, **attributes}
    return event if data is None else event | {"data": data}


def _block(url: str, options: Json) -> Json:
    return {"target": http_target(url), **options} if url else options
