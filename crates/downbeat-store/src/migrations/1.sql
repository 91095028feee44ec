-- Times are epoch milliseconds. KEY, NAME, BYTES, CLUSTERED, ROOMY and UNSQUEEZED stand for each database's own spelling.

-- One row. `filters` rises whenever the event triggers, or which of them are paused, change.
CREATE TABLE settings (
    id KEY, store_id TEXT NOT NULL, secret BYTES NOT NULL,
    filters BIGINT NOT NULL, held BIGINT NOT NULL, released_at BIGINT NOT NULL
);
-- One row: the last serial given to a schedule or revision. Its lock puts saves in order.
CREATE TABLE serials (id KEY, last BIGINT NOT NULL);
-- Row counts, kept apart by node so that nodes do not wait for each other.
CREATE TABLE tallies (node KEY, schedules BIGINT NOT NULL, runs BIGINT NOT NULL);

CREATE TABLE nodes (
    id KEY, number BIGINT NOT NULL, name TEXT NOT NULL, release TEXT NOT NULL,
    started_at BIGINT NOT NULL, expires_at BIGINT NOT NULL, skew BIGINT NOT NULL, leaving BIGINT NOT NULL
);
-- `term` rises each time a holder loads the shard. `since` is when it was last without one.
CREATE TABLE shards (shard KEY, node BIGINT, term BIGINT NOT NULL, since BIGINT NOT NULL, released_at BIGINT);
CREATE TABLE inbox (id KEY, shard BIGINT NOT NULL, weight BIGINT NOT NULL, mail TEXT NOT NULL);

-- What lists and searches read, apart from what every slot writes.
CREATE TABLE names (
    name NAME NOT NULL, schedule BIGINT NOT NULL, folded NAME NOT NULL, workflow NAME, set_name TEXT,
    listens BIGINT NOT NULL, calendars TEXT, tags TEXT, created_at BIGINT NOT NULL, updated_at BIGINT NOT NULL,
    PRIMARY KEY (name)
) CLUSTERED;
CREATE INDEX names_listening ON names (schedule) WHERE listens = 1;
CREATE INDEX names_by_set ON names (set_name) WHERE set_name IS NOT NULL;
CREATE INDEX names_tagged ON names (name) WHERE tags IS NOT NULL;

CREATE TABLE schedules (
    key KEY, revision BIGINT NOT NULL, cursor BIGINT NOT NULL, anchor BIGINT NOT NULL, previous_slot BIGINT,
    paused BIGINT NOT NULL, extra TEXT, pruned_from BIGINT, pruned_to BIGINT
) ROOMY;
CREATE INDEX schedules_paused ON schedules (key) WHERE paused = 1;

-- `source` is null where it equals `json`. A revision that is no longer current is looked at again at `check_at`.
CREATE TABLE revisions (
    id KEY, schedule BIGINT NOT NULL, name NAME NOT NULL, json TEXT NOT NULL, source TEXT, check_at BIGINT
);
CREATE INDEX revisions_to_check ON revisions (check_at) WHERE check_at IS NOT NULL;
CREATE INDEX revisions_retired ON revisions (name) WHERE check_at IS NOT NULL;

CREATE TABLE calendars (name NAME NOT NULL, json TEXT NOT NULL, set_name TEXT, updated_at BIGINT NOT NULL, PRIMARY KEY (name));

CREATE TABLE runs (
    id KEY, salt BIGINT NOT NULL, schedule BIGINT NOT NULL, revision BIGINT NOT NULL, shard BIGINT NOT NULL,
    cause BIGINT NOT NULL, scheduled_at BIGINT NOT NULL, previous_slot BIGINT, state BIGINT NOT NULL,
    due_at BIGINT, started_at BIGINT, ended_at BIGINT, attempts BIGINT NOT NULL, version BIGINT NOT NULL,
    tracked BIGINT NOT NULL, reason TEXT, stop TEXT, detail TEXT, events TEXT
);
CREATE INDEX runs_by_schedule ON runs (schedule, id);
-- States are numbers: 0 is pending and 2 succeeded. Statements repeat these conditions from `tables/run_states.rs`.
CREATE INDEX runs_by_state ON runs (state, id) WHERE state <> 2;
CREATE INDEX runs_queued ON runs (schedule, id) WHERE state = 0 AND due_at IS NULL;
-- An id starts with the time of recording, which places every run by its slot but those recorded over 10 s late.
CREATE INDEX runs_late ON runs (id) WHERE id / 2097152 - scheduled_at > 10000;
-- The built-in runner's steps: a JSON array for each checkpoint.
CREATE TABLE steps (run BIGINT NOT NULL, version BIGINT NOT NULL, steps TEXT NOT NULL, PRIMARY KEY (run, version));

CREATE TABLE waiting (
    id KEY, shard BIGINT NOT NULL, schedule BIGINT NOT NULL, routing BIGINT NOT NULL,
    arrived_at BIGINT NOT NULL, event TEXT NOT NULL, shared_keys BIGINT NOT NULL
);
CREATE INDEX waiting_by_shard ON waiting (shard, id);
-- What became of matched events, with their duplicate keys: one row for each shard in a transaction.
CREATE TABLE journal (id KEY, shard BIGINT NOT NULL, at BIGINT NOT NULL, entries BYTES NOT NULL) UNSQUEEZED;
CREATE INDEX journal_by_shard ON journal (shard, id);
CREATE TABLE set_aside (
    id KEY, kind TEXT NOT NULL, at BIGINT NOT NULL, id_hash BIGINT, schedule BIGINT, schedule_name TEXT,
    origin TEXT, reason TEXT NOT NULL, body BYTES NOT NULL, replayed_at BIGINT
);
CREATE INDEX set_aside_by_kind ON set_aside (kind, id);
CREATE INDEX set_aside_by_event ON set_aside (id_hash) WHERE id_hash IS NOT NULL;
CREATE TABLE positions (topic NAME NOT NULL, part BIGINT NOT NULL, next BIGINT NOT NULL, PRIMARY KEY (topic, part));

CREATE TABLE audit (id KEY, at BIGINT NOT NULL, actor TEXT NOT NULL, action TEXT NOT NULL, subject NAME NOT NULL, note TEXT);
