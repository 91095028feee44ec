-- The leader epoch of the last record that was read. Null where it is not known.
ALTER TABLE positions ADD COLUMN epoch BIGINT;

-- Console sessions that were signed out, each until it would have expired.
CREATE TABLE revoked_sessions (id KEY, expires_at BIGINT NOT NULL);
