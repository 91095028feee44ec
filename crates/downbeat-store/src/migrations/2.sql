-- The leader epoch of the last record that was read. Null where it is not known.
ALTER TABLE positions ADD COLUMN epoch BIGINT;

-- Console sessions that were signed out, each until it would have expired.
CREATE TABLE revoked_sessions (id KEY, expires_at BIGINT NOT NULL);

-- A backup has `is_backup` set. Its first start clears that, and sets `restored_at`.
ALTER TABLE settings ADD COLUMN is_backup BIGINT NOT NULL DEFAULT 0;
ALTER TABLE settings ADD COLUMN restored_at BIGINT;

-- Starts that wait for the end of a pause: a JSON array of whole events, and their entries as in the journal.
CREATE TABLE kept_starts (
    schedule BIGINT NOT NULL, place BIGINT NOT NULL, at BIGINT NOT NULL, entries BYTES NOT NULL, events TEXT NOT NULL,
    PRIMARY KEY (schedule, place)
);

-- One-off times that were accounted for, and then deleted or changed. Saving one again starts nothing.
CREATE TABLE past_one_offs (id KEY, name NAME NOT NULL, at BIGINT NOT NULL, expires_at BIGINT NOT NULL);
CREATE INDEX past_one_offs_by_name ON past_one_offs (name, at);
CREATE INDEX past_one_offs_by_expiry ON past_one_offs (expires_at);

-- A hash of the source that `serve` last applied. Zero where that is not known.
ALTER TABLE names ADD COLUMN served BIGINT DEFAULT 0;
-- The same for a schedule that has been deleted since.
CREATE TABLE deleted_served (name NAME NOT NULL, served BIGINT NOT NULL, PRIMARY KEY (name));

-- Null for an event that began waiting under format 1.
ALTER TABLE waiting ADD COLUMN id_hash BIGINT;

-- Set if the schedule had accepted the event. Its duplicate key was noted no later.
ALTER TABLE set_aside ADD COLUMN accepted_at BIGINT;
UPDATE set_aside SET accepted_at = at WHERE kind = 'expired' OR (kind = 'refused' AND (
    reason = 'too many events were waiting with it'
    OR reason LIKE 'it would have closed a collection%'
    OR reason LIKE 'with this event added%'
    OR reason LIKE 'the schedule''s trigger has changed%'
));

-- Nodes of format 1 look at the format only as they start, so these changes stop those that are still running.
-- They cannot register without this column.
ALTER TABLE nodes ADD COLUMN format BIGINT NOT NULL;
-- They cannot read a SMALLINT, and each of their transactions begins by reading one of these.
POSTGRES_ONLY ALTER TABLE settings ALTER COLUMN held TYPE SMALLINT;
POSTGRES_ONLY ALTER TABLE shards ALTER COLUMN shard TYPE SMALLINT;

-- Hints for a shard's owner: schedules to arm again, and runs to read again. The inbox now holds only events.
CREATE TABLE notices (id KEY, shard BIGINT NOT NULL, notice TEXT NOT NULL);

-- Work that is carried out a page at a time by a shard's owner. One that names a node is left to that node until `due_at`.
CREATE TABLE jobs (id KEY, shard BIGINT NOT NULL, due_at BIGINT NOT NULL, node BIGINT, job TEXT NOT NULL);
-- The parts of a large apply that have yet to be carried out.
CREATE TABLE apply_pages (job BIGINT NOT NULL, page BIGINT NOT NULL, content TEXT NOT NULL, PRIMARY KEY (job, page));
-- Names that were saved or deleted while a large apply was under way, which its later pages leave alone.
CREATE TABLE apply_overrides (name NAME NOT NULL, PRIMARY KEY (name));

-- For each recent value of `settings.filters`, the keys of the schedules that it changed.
CREATE TABLE subscription_changes (id KEY, at BIGINT NOT NULL, schedules BYTES NOT NULL);

-- 1 if the schedule's `until` condition has yet to be evaluated with this event.
ALTER TABLE waiting ADD COLUMN deferred BIGINT;

-- The revision of another schedule's document that an unfinished run is executing.
ALTER TABLE runs ADD COLUMN program BIGINT;
SQLITE_ONLY UPDATE runs SET program = detail ->> 'program' WHERE state <> 2 AND state < 2 AND json_valid(detail);
POSTGRES_ONLY UPDATE runs SET program = substring(detail FROM '"program":([0-9]+)')::bigint WHERE state <> 2 AND state < 2 AND detail LIKE '%"program":%';
CREATE INDEX runs_by_program ON runs (program) WHERE program IS NOT NULL;

CREATE TABLE exclusions (calendar NAME NOT NULL, name NAME NOT NULL, PRIMARY KEY (calendar, name));
CREATE INDEX exclusions_by_name ON exclusions (name);
SQLITE_ONLY INSERT INTO exclusions SELECT DISTINCT c.value, n.name FROM names n, json_each(n.calendars) c;
POSTGRES_ONLY INSERT INTO exclusions SELECT DISTINCT c, n.name FROM names n, json_array_elements_text(n.calendars::json) c;
ALTER TABLE names DROP COLUMN calendars;
