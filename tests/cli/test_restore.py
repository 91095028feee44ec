"""A store that is made from a backup repeats nothing that ran after the backup."""

from harness import consistently, document, downbeat, eventually, schedule


def test_slots_that_ran_after_the_backup_are_missed(start_node, store, receiver, tmp_path, request):
    node, backup = start_node(store=store), tmp_path / "backup.db"
    node.apply(schedule("clock", "* * * * * *", receiver.url, catchup="all"), document("chain", {"after": "PT1S"}))
    receiver.wait_for(1)
    downbeat("backup", backup, "--store", store)
    receiver.wait_for(len(receiver.requests()) + 3)
    node.terminate()
    sent = len(receiver.requests())
    if store.startswith("postgres"):
        store = request.getfixturevalue("postgres").create_database()
        downbeat("migrate", "--from", backup, "--to", store)
    else:
        store = backup

    restored = start_node(store=store)
    restored.restart()
    consistently(lambda: len(receiver.requests()) == sent, "the hold", seconds=1.5)
    assert "on hold" in restored.cli("status").stdout
    restored.cli("release")

    assert "may have run" in restored.wait_for_runs("clock", "missed")[0]["reason"]
    receiver.wait_for(sent + 3)
    run_ids = {}
    for start in receiver.requests():
        assert run_ids.setdefault(start.slot, start.run_id) == start.run_id
    chained = len(restored.runs("test.chain"))
    eventually(lambda: len(restored.runs("test.chain")) > chained + 1, "the chain to go on")
    restored.restart()
    assert not restored.get("/api/v1/status")["node"]["onHold"]
