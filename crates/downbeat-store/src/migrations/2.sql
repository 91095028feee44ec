-- The leader epoch of the last record that was read. Null where it is not known.
ALTER TABLE positions ADD COLUMN epoch BIGINT;

-- Console sessions that were signed out, each until it would have expired.
CREATE TABLE revoked_sessions (id KEY, expires_at BIGINT NOT NULL);

-- Nodes of format 1 look at the format only as they start, so these changes stop those that are still running.
-- They cannot register without this column.
ALTER TABLE nodes ADD COLUMN format BIGINT NOT NULL;
-- They cannot read a SMALLINT, and each of their transactions begins by reading one of these.
POSTGRES_ONLY ALTER TABLE settings ALTER COLUMN held TYPE SMALLINT;
POSTGRES_ONLY ALTER TABLE shards ALTER COLUMN shard TYPE SMALLINT;
