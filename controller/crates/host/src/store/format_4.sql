-- What a command has used. NULL if that is unknown, or if the call is no command.

ALTER TABLE calls ADD COLUMN cpu_time_ms INTEGER;
ALTER TABLE calls ADD COLUMN peak_memory_bytes INTEGER;
