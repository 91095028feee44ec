"""The commands that need no server, and how files and folders are read."""

import json
import re
import subprocess

import pytest

from harness import PROJECT, document, downbeat, schedule


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content, indent=2))


def report(*arguments, **options):
    return json.loads(downbeat(*arguments, "--json", **options).stdout)


def test_validate_points_at_the_line_and_column_of_each_fault(tmp_path):
    lines = ["name: größe", "cronExpression: 0 0 25 * * *", "startWorkflowRequest: {name: w}"]
    write(tmp_path, {"a.yaml": "\r\n".join([*lines, "downbeat: {jitter: PT1S, overlp: skip}"]), "b.json": '{"name": }'})

    errors = downbeat("validate", ".", cwd=tmp_path, expect=1).stderr.splitlines()

    assert errors[0].startswith('error: ./a.yaml:2:1: "größe": cronExpression:') and "hour 25" in errors[0]
    assert errors[3].startswith("error: ./a.yaml:4:26:") and 'did you mean "overlap"?' in errors[3]
    assert errors[4].index("overlp") == errors[5].index("^")
    assert errors[6].startswith("error: ./b.json:1:10: invalid JSON")
    listed = report("validate", ".", cwd=tmp_path, expect=1)
    assert (listed["valid"], listed["errors"][0]["file"], listed["errors"][0]["position"]) == (
        False,
        "./a.yaml",
        [2, 1],
    )


def test_validate_refuses_a_task_that_the_runner_lacks():
    listens = document("d", None, do=[{"hear": {"listen": {"to": {"any": []}}}}])
    refusal = downbeat("validate", "-", stdin=json.dumps(listens), expect=1).stderr
    assert "<stdin>:1:" in refusal and "listen" in refusal


def test_a_folder_is_read_in_order_and_strays_are_passed_over(tmp_path):
    strays = {"README.md": "# Hi", "b.json~": "{", ".b.json.swp": "{", ".git/x.json": "{", "b.json.bak": schedule("b")}
    unrelated = {"workflow.json": {"name": "w", "tasks": []}, "package.json": {"name": "p", "version": "1"}}
    wanted = {"b.json": schedule("b"), "a/día.YML": schedule("a"), "..2027_01_02/c.yaml": schedule("c")}
    write(tmp_path, strays | unrelated | wanted | {"empty.yaml": "# Later.\n"})
    (tmp_path / "..data").symlink_to("..2027_01_02")
    (tmp_path / "c.yaml").symlink_to("..data/c.yaml")
    (tmp_path / ".#b.json").symlink_to("someone@somewhere")

    found = report("validate", ".", "b.json", cwd=tmp_path)

    assert [each["name"] for each in found["schedules"]] == ["a", "b", "c"]
    assert found["passedOver"] == ["./empty.yaml", "./package.json", "./workflow.json"]
    assert "workflow.json: passed over" in downbeat("validate", tmp_path).stderr
    assert "a Conductor workflow" in downbeat("validate", tmp_path / "workflow.json", expect=1).stderr


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"z.json": {"name": "z", "cronExpresion": "* * * * *"}}, "z.json:1:1"),
        ({"z.json": '{"name": "z", "cronEx'}, "invalid JSON"),
        ({"z.json": schedule("good")}, 'z.json:2:3: "good": name: it is also defined in ./good.json'),
        ({"y.yaml": "calendar: {name: c}", "z.yaml": "calendar: {name: c}"}, "also defined in ./y.yaml"),
    ],
)
def test_a_faulty_definition_in_a_folder_is_an_error(tmp_path, files, complaint):
    write(tmp_path, files | {"good.json": schedule("good")})
    assert complaint in downbeat("validate", ".", cwd=tmp_path, expect=1).stderr


def test_paths_that_give_nothing_are_errors(tmp_path):
    assert "no definitions were found" in downbeat("validate", tmp_path, expect=1).stderr
    assert "no such file" in downbeat("validate", tmp_path / "absent", expect=1).stderr
    (tmp_path / "wide.json").write_text(json.dumps(schedule("a")), encoding="utf-16")
    assert "save it as UTF-8" in downbeat("validate", tmp_path, expect=1).stderr
    (tmp_path / "gone.yaml").symlink_to("nowhere")
    assert "gone.yaml: it cannot be read" in downbeat("validate", tmp_path, expect=1).stderr


def test_preview_says_a_cron_in_words_and_marks_both_changes_of_the_clocks():
    def preview(start, *flags):
        cron = ["--cron", "30 2 * * *", "--zone", "Europe/Berlin", "--count", 2]
        return downbeat("preview", *cron, "--from", f"{start}T12:00:00Z", *flags).stdout.splitlines()

    words, gap, after = preview("2027-03-27")
    assert words == "Runs at 02:30 every day (Europe/Berlin)"
    assert "skipped" in gap and after.startswith("Mon  2027-03-29T02:30:00+02:00  2027-03-29T00:30:00Z")
    moved = preview("2027-03-27", "--gap", "run")[1]
    assert "2027-03-28T03:00:00+02:00" in moved and "DST" in moved and "skipped" not in moved
    _, first, second = preview("2027-10-30", "--repeat", "twice")
    assert "+02:00" in first and "first" in first and "+01:00" in second and "second" in second
    assert "minute 61" in downbeat("preview", "--cron", "61 * * * *", expect=2).stderr
    assert "Europe/Berlin" in downbeat("preview", "--cron", "@daily", "--zone", "Europe/Berln", expect=2).stderr


def test_preview_of_files_applies_their_calendars(tmp_path):
    calendar = {"calendar": {"name": "off", "dates": ["2027-01-05"]}}
    write(tmp_path, {"daily.json": schedule("daily", "0 9 * * *", exclude=["off"]), "off.json": calendar})
    window = ["--from", "2027-01-04T00:00:00Z", "--count", 3]

    shown = report("preview", tmp_path, *window)

    assert shown["times"] == ["2027-01-04T09:00:00Z", "2027-01-06T09:00:00Z"]
    assert '"off"' in shown["slots"][1]["skipped"]
    assert 'the calendar "off"' in downbeat("preview", tmp_path / "daily.json", *window).stderr


def test_schema_prints_the_one_that_editors_are_pointed_to():
    assert downbeat("schema").stdout == (PROJECT / "crates/downbeat-core/src/definition/schema.json").read_text()


def test_bash_completes_commands_and_flags():
    def offered(*words):
        ask = f"COMP_WORDS=({' '.join(words)}); COMP_CWORD={len(words) - 1}; _downbeat downbeat {words[-1]} {words[-2]}"
        script = f'{downbeat("completions", "bash").stdout}\n{ask}\necho "${{COMPREPLY[@]}}"'
        return subprocess.run(["bash"], input=script, text=True, capture_output=True, check=True).stdout.split()

    assert offered("downbeat", "schedule", "ba") == ["backfill"]
    assert offered("downbeat", "runs", "list", "--fo") == ["--follow"]


def test_the_reference_has_every_command():
    def commands(*parents):
        listed = downbeat(*parents, "--help").stdout.partition("Commands:\n")[2].partition("\n\n")[0]
        found = [(*parents, name) for name in re.findall(r"^  (\w+)", listed, re.MULTILINE) if name != "help"]
        return [leaf for command in found for leaf in commands(*command) or [command]]

    page, every = (PROJECT / "docs/reference.md").read_text(), [" ".join(command) for command in commands()]
    assert "schedule backfill" in every
    assert [command for command in every if f"`{command}" not in page] == []
