FROM sandboxd-test/bootstrap:2
