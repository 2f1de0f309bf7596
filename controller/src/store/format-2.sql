ALTER TABLE sandboxes ADD COLUMN bound TEXT NOT NULL DEFAULT '{}'; -- JSON: the tools that selection and search have bound

ALTER TABLE calls ADD COLUMN parent TEXT;                          -- the call that made it, such as a cell
ALTER TABLE calls ADD COLUMN activity TEXT;                        -- what end users see: hidden, status or full
ALTER TABLE calls ADD COLUMN by_host INTEGER NOT NULL DEFAULT 0;   -- no model may see it

CREATE TABLE embeddings (
    hash    BLOB NOT NULL UNIQUE,          -- SHA-256 of the endpoint, the model and the text
    vector  BLOB NOT NULL,                 -- 32-bit floats, little-endian, of length 1
    used_ms INTEGER NOT NULL
) STRICT;
