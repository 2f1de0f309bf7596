"""The redirect on a stock kernel, where its modules are not loaded yet."""

import json

SERVE = "mkdir -p /tmp/site && echo hello >/tmp/site/page && busybox httpd -p 8000 -h /tmp/site"


def test_slow_an_ordinary_users_sandboxes_reach_each_other_with_plain_tcp(user):
    shell = user.login()
    for name in ("web", "app"):
        shell.run(f"sandboxctl create --group task --name {name} && sandboxctl exec {name} -- sh -c '{SERVE}'")

    assert json.loads(shell.run("sandboxctl inspect --json app"))["redirected"]
    assert shell.run("sandboxctl exec app -- busybox wget -Y off -qO- http://web:8000/page") == "hello"
    refused = shell.attempt("sandboxctl exec app -- bash -c ': </dev/tcp/web/8001'")
    assert "Connection refused" in refused.stderr
    assert "nothing listens on port 8001 of web" in refused.stderr
