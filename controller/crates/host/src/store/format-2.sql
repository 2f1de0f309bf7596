ALTER TABLE sandboxes ADD COLUMN bound TEXT NOT NULL DEFAULT '{}'; -- JSON: the tools that selection and search have bound
ALTER TABLE sandboxes ADD COLUMN board TEXT NOT NULL DEFAULT '[]'; -- JSON: the tasks of its agents
ALTER TABLE sandboxes ADD COLUMN conversation TEXT NOT NULL DEFAULT '{}'; -- JSON: what its own agent was asked, and said

ALTER TABLE calls ADD COLUMN parent TEXT;                          -- the call that made it, such as a cell
ALTER TABLE calls ADD COLUMN activity TEXT;                        -- what end users see: hidden, status or full
ALTER TABLE calls ADD COLUMN by_host INTEGER NOT NULL DEFAULT 0;   -- no model may see it

CREATE TABLE embeddings (
    hash    BLOB NOT NULL UNIQUE,          -- SHA-256 of the endpoint, the model and the text
    vector  BLOB NOT NULL,                 -- 32-bit floats, little-endian, of length 1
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
