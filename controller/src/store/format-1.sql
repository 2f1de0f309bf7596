CREATE TABLE sandboxes (
    id         TEXT PRIMARY KEY,
    name       TEXT NOT NULL,
    phase      TEXT NOT NULL,              -- creating, ready, removing or removed
    spec       TEXT NOT NULL,              -- JSON: all that is needed to start it again
    todos      TEXT NOT NULL DEFAULT '[]', -- JSON
    created_ms INTEGER NOT NULL,
    removed_ms INTEGER
) STRICT;

CREATE TABLE calls (
    number     INTEGER PRIMARY KEY,        -- the order in which calls began
    id         TEXT NOT NULL UNIQUE,
    revision   INTEGER NOT NULL,           -- the order in which they last changed
    sandbox    TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    tool       TEXT NOT NULL,
    summary    TEXT NOT NULL,
    status     TEXT NOT NULL,              -- pending, running, ok, error or denied
    decision   TEXT,
    decided_by TEXT,
    rule       TEXT,
    started_ms INTEGER NOT NULL,
    ended_ms   INTEGER,
    outcome    TEXT,
    body_bytes INTEGER,                    -- the output is this much of the result's text, or if NULL a file
    result     BLOB,                       -- a sandboxctl.v1.ToolResult
    arguments  TEXT NOT NULL
) STRICT;

CREATE INDEX calls_by_revision ON calls (revision);
CREATE INDEX calls_by_sandbox ON calls (sandbox);
