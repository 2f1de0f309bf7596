-- From format 2 to format 3: layers, images, and the labels and lifetimes of snapshots.

ALTER TABLE snapshots ADD COLUMN labels TEXT NOT NULL DEFAULT '{}';    -- JSON
ALTER TABLE snapshots ADD COLUMN life TEXT NOT NULL DEFAULT '{}';      -- JSON: its TTL and its lease

CREATE TABLE layers (
    id       TEXT PRIMARY KEY,             -- also the name of its directory
    of_image INTEGER NOT NULL,             -- whether its files belong to the users of images
    digest   TEXT UNIQUE,                  -- for an unpacked layer, the hash of its uncompressed archive
    bytes    INTEGER,                      -- its size, once it can no longer change and has been measured
    entries  INTEGER
) STRICT;

CREATE TABLE stacks (
    holder   TEXT NOT NULL,                -- sandbox:ID, snapshot:ID or image:ID
    position INTEGER NOT NULL,             -- 0 is the bottom
    layer    TEXT NOT NULL,
    PRIMARY KEY (holder, position)
) STRICT, WITHOUT ROWID;

CREATE INDEX stacks_by_layer ON stacks (layer);

CREATE TABLE images (
    id         TEXT PRIMARY KEY,
    config     TEXT NOT NULL,              -- JSON: its OCI configuration
    created_ms INTEGER NOT NULL
) STRICT;
