-- The schema of format 2, the first that was released. Never edit it: add a step to MIGRATIONS in schema.rs.

CREATE TABLE sandboxes (
    id           TEXT PRIMARY KEY,
    name         TEXT NOT NULL,
    team         TEXT NOT NULL,
    phase        TEXT NOT NULL,              -- creating, ready, removing or removed
    spec         TEXT NOT NULL,              -- JSON: all that is needed to start the sandbox again
    labels       TEXT NOT NULL,              -- JSON
    life         TEXT NOT NULL,              -- JSON: its deadlines, and whether it is paused
    key          TEXT,                       -- the idempotency key that it was created with
    digest       TEXT,                       -- the hash of the request that had that key
    todos        TEXT NOT NULL DEFAULT '[]', -- JSON
    created_ms   INTEGER NOT NULL,
    removed_ms   INTEGER,
    bound        TEXT NOT NULL DEFAULT '{}', -- JSON: the tools that selection and search have bound
    board        TEXT NOT NULL DEFAULT '[]', -- JSON: the tasks of its agents
    conversation TEXT NOT NULL DEFAULT '{}'  -- JSON: the conversation of its own agent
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
    digest     TEXT,                       -- the hash of the request that had that key
    shown      TEXT,                       -- the hash of what its approval shows, if it can be asked again
    started_ms INTEGER NOT NULL,
    ended_ms   INTEGER,
    outcome    TEXT,
    body_bytes INTEGER,                    -- how much of the result's text is output; NULL if the output is in a file
    result     BLOB,                       -- a sandboxctl.v1.ToolResult
    arguments  TEXT NOT NULL,
    parent     TEXT,                       -- the call that made this one, such as a cell of run_code
    activity   TEXT,                       -- what end users see: hidden, status or full
    by_host    INTEGER NOT NULL DEFAULT 0  -- if set, no model may see the call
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
    kept       INTEGER NOT NULL,           -- 0 while it is being created or removed, or if it is only for a fork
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

CREATE TABLE embeddings (
    hash    BLOB NOT NULL UNIQUE,          -- SHA-256 of the endpoint, the model and the text
    vector  BLOB NOT NULL,                 -- 32-bit floats, little-endian, normalized to length 1
    used_ms INTEGER NOT NULL
) STRICT;

CREATE TABLE memories (
    id          TEXT PRIMARY KEY,
    team        TEXT NOT NULL,
    scope       TEXT NOT NULL,
    name        TEXT,                      -- only an entity has one
    identity    TEXT NOT NULL,             -- its name in lower case, or else a hash of its content
    entity_type TEXT NOT NULL,
    content     TEXT NOT NULL,
    properties  TEXT NOT NULL,             -- JSON
    created_ms  INTEGER NOT NULL,
    updated_ms  INTEGER NOT NULL,
    UNIQUE (team, scope, identity)
) STRICT;

CREATE INDEX memories_by_scope ON memories (team, scope);

CREATE TABLE relations (
    source        TEXT NOT NULL REFERENCES memories ON DELETE CASCADE,
    target        TEXT NOT NULL REFERENCES memories ON DELETE CASCADE,
    relation_type TEXT NOT NULL,
    description   TEXT NOT NULL,
    PRIMARY KEY (source, target, relation_type)
) STRICT;

CREATE INDEX relations_by_target ON relations (target);

CREATE TABLE artifacts (
    id         TEXT PRIMARY KEY,           -- also the name of its file
    team       TEXT NOT NULL,
    sandbox    TEXT NOT NULL,
    name       TEXT NOT NULL,
    media_type TEXT NOT NULL,
    size       INTEGER NOT NULL,
    sha256     TEXT NOT NULL,
    created_ms INTEGER NOT NULL
) STRICT;

CREATE INDEX artifacts_by_team ON artifacts (team);
