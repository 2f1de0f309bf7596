"""How Compose files are read, and which keys are refused."""

import pytest
from conftest import write_tree
from sandboxctl import errors
from sandboxctl._compose import load, parse_project, project_variables
from sandboxctl._compose.variables import interpolate

VARIABLES = {"SET": "value", "EMPTY": ""}


@pytest.fixture
def home():
    """These tests need no controller."""


@pytest.fixture
def parse(tmp_path):
    def parse(*texts, roots=None):
        files = {f"compose{index}.yaml": text for index, text in enumerate(texts)}
        write_tree(tmp_path, files)
        variables = project_variables(tmp_path, VARIABLES)
        return parse_project(load([tmp_path / name for name in files], variables), tmp_path, variables, roots)

    return parse


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$SET/${SET}x/$UNSET/$$SET/$1/$", "value/valuex//$SET/$1/$"),
        ("${EMPTY:-a} ${EMPTY-a} ${UNSET-a} ${SET:-a}", "a  a value"),
        ("${EMPTY:+a} ${EMPTY+a} ${UNSET+a} ${SET:+a}", " a  a"),
        ("${UNSET:-${ALSO_UNSET:-{$SET}}}!", "{value}!"),
        ("${EMPTY?why}${SET:?why}", "value"),
    ],
)
def test_variables_are_substituted_as_the_specification_says(text, expected):
    assert interpolate(text, VARIABLES) == expected


@pytest.mark.parametrize(
    "encode", [str.encode, lambda text: text.encode("utf-8-sig"), lambda text: text.encode("utf-16")]
)
def test_values_stay_as_they_are_written_in_any_encoding(parse, tmp_path, encode):
    write_tree(tmp_path, {".env": "\ufeffFROM_DOT_ENV=é\r\n", "more.env": "A=file\r\nB='two words'\r\n"})
    text = """x-common: &common {image: base, mem_limit: 1.5g}
services:
  a:
    <<: *common
    command: sh -c "echo $$HOME café"
    env_file: more.env
    environment: {A: no, VERSION: 1.10, MODE: 0755, SET: , UNSET: , DOT: $FROM_DOT_ENV, args: x}
    ports: [22:22, "127.0.0.1::80", 5900]
    healthcheck: {test: exit 0, interval: 1m30s}
"""
    service = parse(encode(text.replace("\n", "\r\n"))).services["a"]
    assert service.command == ["sh", "-c", "echo $HOME café"]
    assert service.env == {
        "A": "no",
        "B": "two words",
        "VERSION": "1.10",
        "MODE": "0755",
        "SET": "value",
        "DOT": "é",
        "args": "x",
    }
    assert (service.ports, service.limits.memory) == ({22: 22, 80: 0, 5900: 0}, 3 << 29)
    assert (service.health_check.command, service.health_check.interval) == (["/bin/sh", "-c", "exit 0"], 90)


def test_a_later_file_is_laid_over_an_earlier_one(parse, tmp_path):
    first = "services: {a: {build: ., command: [one, two], environment: [A=1, B=1], depends_on: [b]}, b: {image: b}}"
    second = """services:
  a: {build: {args: [X=1]}, command: [three], environment: {B: 2}, depends_on: {c: {condition: service_healthy}}}
  c: {image: c}
  off: {image: d, profiles: [debug]}"""
    services = parse(first, second).services
    assert (list(services), services["a"].command, services["a"].env) == (
        ["a", "b", "c"],
        ["three"],
        {"A": "1", "B": "2"},
    )
    assert services["a"].dependencies == {"b": "service_started", "c": "service_healthy"}
    assert (services["a"].build.context, services["a"].build.arguments) == (tmp_path, (("X", "1"),))


def test_networks_become_groups(parse):
    project = parse("""services:
  a: {image: x}
  b: {image: x}
  c: {image: x, networks: [inner]}
  d: {image: x, networks: [inner]}
  e: {image: x, network_mode: none}
networks: {inner: {internal: true}}""")
    assert (project.groups, project.online) == ({"a": 0, "b": 0, "c": 1, "d": 1}, {"a", "b"})


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ("privileged: true", "services.a.privileged"),
        ("cap_add: [SYS_ADMIN]", "services.a.cap_add"),
        ("cap_drop: [ALL]", "services.a.cap_drop"),
        ("security_opt: ['seccomp:unconfined']", "services.a.security_opt"),
        ("devices: [/dev/kvm], ulimits: {nofile: 10}", "`services.a.devices`, `services.a.ulimits`"),
        ("network_mode: host", "services.a.network_mode"),
        ("extra_hosts: ['a:192.0.2.1']", "services.a.extra_hosts"),
        ("hostname: other", "services.a.hostname"),
        ("networks: {default: {aliases: [other]}}", "services.a.networks.default.aliases"),
        ("networks: {default: {ipv4_address: 192.0.2.1}}", "services.a.networks.default.ipv4_address"),
        ("volumes: ['.:/out']", "add `:ro`"),
        ("volumes: ['/etc:/in:ro']", "outside the task's directory"),
        ("volumes: ['./link:/in:ro']", "outside the task's directory"),
        ("env_file: ../secrets", "outside the task's directory"),
        ("build: ..", "outside the task's directory"),
        ("build: {dockerfile: /etc/passwd}", "outside the task's directory"),
        ("build: {secrets: [key]}", "services.a.build.secrets"),
        ("volumes: ['shared:/data']", "sandboxes share no files"),
        ("deploy: {replicas: 2}", "services.a.deploy.replicas"),
        ("deploy: {resources: {reservations: {devices: [{driver: nvidia}]}}}", "reservations.devices"),
        ("ports: ['53:53/udp']", "services.a.ports"),
        ("pull_policy: never", "services.a.pull_policy"),
        ("depends_on: [a]", "cycle"),
        ("depends_on: [z]", "z, which is not a service"),
        ("mem_limit: lots", "`services.a.mem_limit` must be a size"),
        ("command: 'echo \"'", "balanced quotes"),
        ("user: '${UNSET:?say who}'", "UNSET is required: say who"),
        ("image: [", "not valid YAML"),
        ("x-loop: &loop [*loop]", "nested too deeply"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(parse, tmp_path, keys, named):
    (tmp_path / "link").symlink_to("/etc")
    with pytest.raises(errors.ComposeError) as caught:
        parse(f"services: {{a: {{image: x, {keys}}}, b: {{image: x, volumes: ['shared:/data']}}}}", roots=[tmp_path])
    assert named in str(caught.value) and caught.value.hint and caught.value.caused_by_task


def test_a_service_between_two_networks_and_an_alias_bomb_are_refused(parse):
    bridge = "services: {a: {image: x, networks: [m]}, b: {image: x, networks: [m, n]}, c: {image: x, networks: [n]}}"
    with pytest.raises(errors.ComposeError, match="b reaches a and c"):
        parse(bridge + "\nnetworks: {m: , n: }")
    levels = [f"x-{level}: &l{level} [{', '.join([f'*l{level - 1}'] * 10)}]" for level in range(1, 10)]
    with pytest.raises(errors.ComposeError, match="more than 100,000 values"):
        parse("\n".join(["x-0: &l0 x", *levels]))


def test_an_untrusted_project_gets_no_variable_or_file_of_the_host(tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_KEY", "secret")

    def parse(keys):
        write_tree(tmp_path, {"compose.yaml": f"services: {{a: {{image: x, {keys}}}}}", "more.env": "A=${HOST_KEY}"})
        variables = project_variables(tmp_path, {"DECLARED": "yes"}, trusted=False)
        return parse_project(load([tmp_path / "compose.yaml"], variables), tmp_path, variables, [tmp_path])

    assert parse("environment: [DECLARED, UNSET]").services["a"].env == {"DECLARED": "yes"}
    for keys in ["user: $HOST_KEY", "user: '${HOST_KEY:-x}'", "environment: [HOST_KEY]", "build: {args: [HOST_KEY]}"]:
        with pytest.raises(errors.ComposeError, match="HOST_KEY"):
            parse(keys)
    with pytest.raises(errors.ComposeError, match="refers to other variables"):
        parse("env_file: more.env")
    (tmp_path / ".env").symlink_to("/etc/os-release")
    with pytest.raises(errors.ComposeError, match="symbolic link"):
        parse("")
