"""PostgresStore's tables and statements.

Each operation is one statement, never an open transaction, so a process that freezes holds no row that others need.
A value is a row in `{values}` and its pieces in `{parts}`, so an append adds one row whatever the value's size.
"""

CREATE = """
-- Replicas that start together take turns, since IF NOT EXISTS does not see a table that is not committed yet.
SELECT pg_advisory_xact_lock(hashtext('spanwise tables'));
CREATE TABLE IF NOT EXISTS {values} (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name bytea NOT NULL UNIQUE,
    key bytea NOT NULL,
    size bigint NOT NULL
);
CREATE TABLE IF NOT EXISTS {parts} (
    value_id bigint NOT NULL REFERENCES {values} ON DELETE CASCADE,
    ends_at bigint NOT NULL,
    receipt text NOT NULL UNIQUE,
    data bytea NOT NULL,
    PRIMARY KEY (value_id, ends_at)
);
CREATE TABLE IF NOT EXISTS {locks} (
    name bytea PRIMARY KEY,
    holder text NOT NULL,
    taken_at bigint NOT NULL,
    expires bigint NOT NULL,
    taken_over boolean NOT NULL DEFAULT false
)
"""

# $1 is the name, and $2 the offset.
READ = """
SELECT (
    SELECT coalesce(string_agg(substr(data, skipped::int + 1), '' ORDER BY ends_at), '')
    FROM {parts}, greatest($2 - (ends_at - length(data)), 0) AS skipped
    WHERE value_id = value.id AND ends_at > $2
) FROM {values} AS value WHERE name = $1
"""
# No UTF-8 has the byte ff, so this range is all that begins with $1.
LIST = "SELECT key FROM {values} WHERE name >= $1 AND name < $1 || decode('ff', 'hex')"

# In microseconds, by the server's clock.
_NOW = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint"
# A record of an earlier holder, or none, means that the server has rolled back, and not that the lock is lost.
_UNLESS_LOST = """
ON CONFLICT (name) DO UPDATE SET holder = excluded.holder, taken_at = excluded.taken_at, expires = excluded.expires
WHERE lock.holder = excluded.holder OR lock.taken_at < excluded.taken_at
"""

# $1 is the name, $2 the holder, and $3 the length of a lease.
ACQUIRE = f"""
INSERT INTO {{locks}} AS lock (name, holder, taken_at, expires) VALUES ($1, $2, {_NOW}, {_NOW} + $3)
ON CONFLICT (name) DO UPDATE SET
    holder = excluded.holder,
    taken_at = greatest(excluded.taken_at, lock.taken_at + 1),
    expires = excluded.expires,
    taken_over = lock.taken_over OR lock.holder <> excluded.holder
WHERE lock.holder = excluded.holder OR lock.expires <= excluded.taken_at
RETURNING taken_at
"""
# Rows are locked in order of name, so that two processes cannot wait for each other.
RENEW = f"""
INSERT INTO {{locks}} AS lock (name, holder, taken_at, expires)
SELECT *, {_NOW} + $4 FROM unnest($1::bytea[], $2::text[], $3::bigint[]) ORDER BY 1
{_UNLESS_LOST}
"""
FORGET_OLD_LOCKS = f"DELETE FROM {{locks}} WHERE expires < {_NOW} - 86400000000"
RELEASE = f"""
WITH kept AS (UPDATE {{locks}} SET expires = {_NOW} WHERE name = $1 AND holder = $2 AND taken_over)
DELETE FROM {{locks}} WHERE name = $1 AND holder = $2 AND NOT taken_over
"""

# An edit renews its lease. That locks the lease's row, so nobody can take it over before the edit commits.
# It gives one row, which says whether the edit is done, or none if the lease is lost.
_EDIT = f"""
WITH given (name, holder, taken_at, lease, key, data, size, receipt) AS (
    SELECT $1::bytea, $2::text, $3::bigint, $4::bigint, $5::bytea, $6::bytea, $7::bigint, $8::text
), held AS (
    INSERT INTO {{locks}} AS lock (name, holder, taken_at, expires)
    SELECT name, holder, taken_at, {_NOW} + lease FROM given WHERE holder <> ''
    {_UNLESS_LOST} RETURNING true
), allowed AS (
    SELECT *, EXISTS (SELECT FROM {{parts}} WHERE receipt = $8) AS is_repeat
    FROM given WHERE holder = '' OR EXISTS (SELECT FROM held)
), edit AS (SELECT * FROM allowed WHERE NOT is_repeat)
"""
_REMOVED = ", removed AS (DELETE FROM {values} WHERE name = $1 AND EXISTS (SELECT FROM edit) RETURNING true)"
_ADD_PART = """
, part AS (
    INSERT INTO {parts} (value_id, ends_at, receipt, data)
    SELECT grown.id, grown.size, receipt, data FROM grown, edit WHERE length(data) > 0
)
SELECT is_repeat OR EXISTS (SELECT FROM grown) FROM allowed
"""
DELETE = f"{_EDIT}{_REMOVED} SELECT true FROM allowed"
# The old row goes, and all its parts with it. Counting what was removed makes that happen first.
WRITE = f"""{_EDIT}{_REMOVED}, grown AS (
    INSERT INTO {{values}} (name, key, size)
    SELECT name, key, length(data) FROM edit, (SELECT count(*) FROM removed) AS counted
    RETURNING id, size
){_ADD_PART}"""
APPEND = f"""{_EDIT}, grown AS (
    INSERT INTO {{values}} AS value (name, key, size) SELECT name, key, length(data) FROM edit
    ON CONFLICT (name) DO UPDATE SET size = value.size + excluded.size WHERE $7 IS NULL OR value.size = 0
    RETURNING id, size
){_ADD_PART}"""
# For an append that states a size above 0, so the key must be there already.
EXTEND = f"""{_EDIT}, grown AS (
    UPDATE {{values}} AS value SET size = value.size + length(data) FROM edit WHERE value.name = $1 AND value.size = $7
    RETURNING value.id, value.size
){_ADD_PART}"""
