FROM sandboxd-test/postgres:2
