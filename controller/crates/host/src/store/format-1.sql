CREATE TABLE sandboxes (
    id         TEXT PRIMARY KEY,
    name       TEXT NOT NULL,
    team       TEXT NOT NULL,
    phase      TEXT NOT NULL,              -- creating, ready, removing or removed
    spec       TEXT NOT NULL,              -- JSON: all that is needed to start it again
    labels     TEXT NOT NULL,              -- JSON
    life       TEXT NOT NULL,              -- JSON: its deadlines, and whether it is paused
    key        TEXT,                       -- the idempotency key that made it
    digest     TEXT,                       -- of the request that had that key
    todos      TEXT NOT NULL DEFAULT '[]', -- JSON
    created_ms INTEGER NOT NULL,
    removed_ms INTEGER
) STRICT;

CREATE INDEX sandboxes_by_name ON sandboxes (name);
CREATE INDEX sandboxes_by_key ON sandboxes (team, key) WHERE key IS NOT NULL;

CREATE TABLE calls (
    number     INTEGER PRIMARY KEY,        -- the order in which calls began
    id         TEXT NOT NULL UNIQUE,
    revision   INTEGER NOT NULL,           -- the order in which they last changed
    sandbox    TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    team       TEXT NOT NULL,
    actor      TEXT NOT NULL,
    tool       TEXT NOT NULL,
    summary    TEXT NOT NULL,
    status     TEXT NOT NULL,              -- pending, running, ok, error or denied
    decision   TEXT,
    decided_by TEXT,
    rule       TEXT,
    key        TEXT,                       -- its idempotency key
    digest     TEXT,                       -- of the request that had that key
    shown      TEXT,                       -- the hash of what its approval shows, if it can be asked again
    started_ms INTEGER NOT NULL,
    ended_ms   INTEGER,
    outcome    TEXT,
    body_bytes INTEGER,                    -- the output is this much of the result's text, or if NULL a file
    result     BLOB,                       -- a sandboxctl.v1.ToolResult
    arguments  TEXT NOT NULL
) STRICT;

CREATE INDEX calls_by_revision ON calls (revision);
CREATE INDEX calls_by_sandbox ON calls (sandbox);
CREATE INDEX open_calls ON calls (number) WHERE ended_ms IS NULL;
CREATE UNIQUE INDEX calls_by_key ON calls (sandbox, key) WHERE key IS NOT NULL;

CREATE TABLE snapshots (
    id         TEXT PRIMARY KEY,
    name       TEXT NOT NULL,
    team       TEXT NOT NULL,
    sandbox    TEXT NOT NULL,
    spec       TEXT NOT NULL,              -- JSON, as for a sandbox
    kept       INTEGER NOT NULL,           -- otherwise it is half made, half removed, or only for a fork
    created_ms INTEGER NOT NULL
) STRICT;

CREATE TABLE tokens (
    id         TEXT PRIMARY KEY,
    hash       TEXT NOT NULL UNIQUE,       -- SHA-256
    parent     TEXT REFERENCES tokens ON DELETE CASCADE,
    name       TEXT NOT NULL,
    role       TEXT NOT NULL,
    team       TEXT,
    sandbox    TEXT,
    created_ms INTEGER NOT NULL,
    expires_ms INTEGER
) STRICT;
