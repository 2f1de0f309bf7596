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

CREATE TABLE team_images (                 -- the images that a team has pulled, imported or built
    team  TEXT NOT NULL,
    image TEXT NOT NULL,
    PRIMARY KEY (team, image)
) STRICT, WITHOUT ROWID;

CREATE TABLE image_names (
    team  TEXT NOT NULL,
    name  TEXT NOT NULL,                   -- in its shortest form, with a tag or a digest
    image TEXT NOT NULL,
    PRIMARY KEY (team, name),
    FOREIGN KEY (team, image) REFERENCES team_images ON DELETE CASCADE
) STRICT, WITHOUT ROWID;

CREATE TABLE build_cache (
    team  TEXT NOT NULL,
    key   TEXT NOT NULL,                   -- the hash of a build step and its inputs
    image TEXT NOT NULL,
    PRIMARY KEY (team, key)
) STRICT, WITHOUT ROWID;

CREATE TABLE layer_suppliers (             -- the teams that have shown that they have an unpacked layer's archive
    layer TEXT NOT NULL REFERENCES layers ON DELETE CASCADE,
    team  TEXT NOT NULL,
    PRIMARY KEY (layer, team)
) STRICT, WITHOUT ROWID;

-- What a command has used. NULL if that is unknown, or if the call is no command.
ALTER TABLE calls ADD COLUMN cpu_time_ms INTEGER;
ALTER TABLE calls ADD COLUMN peak_memory_bytes INTEGER;
