"""Turns a Compose document into the services that sandboxes can run, or names the key that they cannot honour."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from ..errors import ComposeError
from .document import Document
from .fields import Fields
from .health import HealthCheck
from .networks import assign_groups, parse_networks, parse_service_networks
from .variables import read_env_file
from .volumes import Volume, parse_volumes

KEYS_WITHOUT_EFFECT = (
    "annotations",
    "expose",
    "init",
    "labels",
    "logging",
    "mem_reservation",
    "stop_grace_period",
    "stop_signal",
)
"""What these ask for is already so in a sandbox, or cannot be observed from inside it."""
CAPABILITIES = {"CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "NET_BIND_SERVICE", "SETGID", "SETUID"}
"""What root has in a sandbox."""
CONDITIONS = ("service_started", "service_healthy", "service_completed_successfully")
PULL_POLICIES = (None, "always", "build", "if_not_present", "missing")
RESTART_POLICIES = ("no", "false", "always", "unless-stopped", "on-failure")


@dataclass(frozen=True)
class Build:
    context: Path
    dockerfile: Path
    target: str | None
    arguments: tuple[tuple[str, str], ...]
    no_cache: bool
    pull: bool


@dataclass(frozen=True)
class Limits:
    memory: int | None
    cpus: float | None
    pids: int | None
    shared_memory: int | None


@dataclass(frozen=True)
class Service:
    name: str
    image: str | None
    build: Build | None
    pull: bool
    platform: str | None
    entrypoint: list[str] | None
    command: list[str] | None
    env: dict[str, str]
    workdir: str | None
    user: str | None
    tty: bool
    stdin: bool
    restart: str
    read_only_root: bool
    limits: Limits
    health_check: HealthCheck
    dependencies: dict[str, str]
    """The condition that each other service must reach first."""
    networks: frozenset[str]
    hostname: str | None
    container_name: str | None
    ports: dict[int, int]
    """The host's port for each published port. Zero means any."""
    volumes: list[Volume]
    is_default: bool
    """Whether it has Inspect's `x-default`."""


@dataclass(frozen=True)
class Project:
    services: dict[str, Service]
    groups: dict[str, int]
    """The number of each service's group. A service that reaches no other has none."""
    online: frozenset[str]
    """The services that are on a network with a route out."""


def parse_project(
    document: Document, directory: Path, variables: Mapping[str, str], roots: Sequence[Path] | None = None
) -> Project:
    """Paths are relative to `directory`. With `roots`, each must lead to somewhere inside one of those."""
    top = Fields(document, "")
    top.ignore("name", "version")
    is_internal = parse_networks(top)
    for volume in top.children("volumes").values():
        volume.ignore("labels")
        volume.finish()
    parser = _ServiceParser(directory, variables, roots)
    active_profiles = set((os.environ.get("COMPOSE_PROFILES") or variables.get("COMPOSE_PROFILES", "")).split(","))
    services = {}
    for name, fields in top.children("services").items():
        profiles = fields.texts("profiles")
        if not profiles or active_profiles.intersection(profiles):
            services[name] = parser.parse(name, fields, is_internal)
    top.finish()
    if not services:
        raise ComposeError("the Compose configuration has no services", "add one under `services`")

    groups = assign_groups({name: service.networks for name, service in services.items()})
    for name in groups:
        _check_names(services[name])
    _check_dependencies(services)
    _check_named_volumes(services)
    online = [name for name, service in services.items() if not all(is_internal[net] for net in service.networks)]
    return Project(services, groups, frozenset(online))


class _ServiceParser:
    def __init__(self, directory: Path, variables: Mapping[str, str], roots: Sequence[Path] | None):
        self._directory = directory
        self._variables = variables
        self._roots = roots

    def parse(self, name: str, fields: Fields, known_networks: Mapping[str, bool]) -> Service:
        fields.ignore(*KEYS_WITHOUT_EFFECT)
        _check_privileges(fields)
        pull_policy = fields.text("pull_policy")
        if pull_policy not in PULL_POLICIES and not (pull_policy == "never" and fields.has("build")):
            fields.refuse("pull_policy", f"it is {pull_policy!r}, and a missing image is always pulled")
        restart = fields.text("restart") or "no"
        if restart not in RESTART_POLICIES:
            fields.refuse("restart", f"it is {restart!r}", "use no, always, unless-stopped or on-failure")
        service = Service(
            name=name,
            image=fields.text("image"),
            build=self._parse_build(fields.nested("build")) if fields.has("build") else None,
            pull=pull_policy == "always",
            platform=fields.text("platform"),
            entrypoint=fields.words("entrypoint"),
            command=fields.words("command"),
            env=self._parse_env_files(fields) | self._fill_in(fields.pairs("environment")),
            workdir=fields.text("working_dir"),
            user=fields.text("user"),
            tty=bool(fields.flag("tty")),
            stdin=bool(fields.flag("stdin_open")),
            restart=restart,
            read_only_root=bool(fields.flag("read_only")),
            limits=_parse_limits(fields),
            health_check=HealthCheck.parse(fields.nested("healthcheck")),
            dependencies=_parse_dependencies(fields),
            networks=parse_service_networks(name, fields, known_networks),
            hostname=fields.text("hostname"),
            container_name=fields.text("container_name"),
            ports=dict(_parse_port(fields, item) for item in fields.items("ports")),
            volumes=parse_volumes(fields, self._resolve),
            is_default=bool(fields.flag("x-default")),
        )
        fields.finish()
        if not service.image and not service.build:
            raise ComposeError(f"`{fields.path}` has neither `image` nor `build`", "add one of them")
        return service

    def _parse_build(self, fields: Fields) -> Build:
        context = self._resolve(fields, "context", fields.text("context") or ".")
        if not context.is_dir():
            fields.refuse("context", f"{context} is not a directory", "name a directory on this machine")
        fields.ignore("cache_from", "labels")
        build = Build(
            context=context,
            dockerfile=self._resolve(fields, "dockerfile", str(context / (fields.text("dockerfile") or "Dockerfile"))),
            target=fields.text("target"),
            arguments=tuple(sorted(self._fill_in(fields.pairs("args")).items())),
            no_cache=bool(fields.flag("no_cache")),
            pull=bool(fields.flag("pull")),
        )
        fields.finish()
        return build

    def _parse_env_files(self, fields: Fields) -> dict[str, str]:
        env: dict[str, str] = {}
        for item in fields.items("env_file"):
            entry = Fields({"path": item} if isinstance(item, str) else item, fields.name_of("env_file"))
            path = self._resolve(fields, "env_file", entry.text("path") or "")
            if entry.flag("required") is not False or path.exists():
                env |= read_env_file(path, expands=self._roots is None)
            entry.finish()
        return env

    def _fill_in(self, pairs: Mapping[str, str | None]) -> dict[str, str]:
        """A name without a value takes that of the variable, and is left out if there is none."""
        filled = {name: self._variables.get(name) if value is None else value for name, value in pairs.items()}
        return {name: value for name, value in filled.items() if value is not None}

    def _resolve(self, fields: Fields, key: str, text: str) -> Path:
        path = (self._directory / os.path.expanduser(text)).resolve()
        if self._roots is not None and not any(path.is_relative_to(root.resolve()) for root in self._roots):
            fields.refuse(key, f"{path} is outside the task's directory", "move it into the task")
        return path


def _check_privileges(fields: Fields) -> None:
    if fields.flag("privileged"):
        fields.refuse("privileged", "a sandbox is never privileged")
    if missing := _capability_names(fields, "cap_add") - CAPABILITIES:
        fields.refuse("cap_add", f"a sandbox never has {', '.join(sorted(missing))}")
    if kept := _capability_names(fields, "cap_drop") & {*CAPABILITIES, "ALL"}:
        cause = (
            f"it drops {', '.join(sorted(kept))}, and root in a sandbox always has {', '.join(sorted(CAPABILITIES))}"
        )
        fields.refuse("cap_drop", cause, "remove it, and set `user` to run without capabilities")
    for option in fields.texts("security_opt"):
        if option.replace("=", ":") not in ("no-new-privileges", "no-new-privileges:true"):
            fields.refuse("security_opt", f"a sandbox's isolation cannot be changed by {option!r}")


def _capability_names(fields: Fields, key: str) -> set[str]:
    return {name.upper().removeprefix("CAP_") for name in fields.texts(key)}


def _parse_limits(service: Fields) -> Limits:
    deploy = service.nested("deploy")
    if deploy.integer("replicas") not in (None, 1):
        deploy.refuse("replicas", "a service is one sandbox", "write one service for each replica")
    resources = deploy.nested("resources")
    ceilings = resources.nested("limits")
    reservations = resources.nested("reservations")
    reservations.ignore("cpus", "memory")
    memory = _first_positive(service.size("mem_limit"), ceilings.size("memory"))
    pids = _first_positive(service.integer("pids_limit"), ceilings.integer("pids"))
    limits = Limits(
        memory=int(memory) if memory else None,
        cpus=_first_positive(service.number("cpus"), ceilings.number("cpus")),
        pids=int(pids) if pids else None,
        shared_memory=service.size("shm_size"),
    )
    if service.size("memswap_limit") not in (None, limits.memory):
        service.refuse("memswap_limit", "a sandbox with a memory limit has no swap", "set it to the memory limit")
    for fields in (reservations, ceilings, resources, deploy):
        fields.finish()
    return limits


def _first_positive(*numbers: float | None) -> float | None:
    """Compose takes 0 and -1 to mean no limit."""
    return next((number for number in numbers if number is not None and number > 0), None)


def _parse_dependencies(service: Fields) -> dict[str, str]:
    dependencies = {}
    for link in service.texts("links"):
        name, _, alias = link.partition(":")
        if alias not in ("", name):
            service.refuse("links", f"{link!r} gives {name} a second host name", f"connect to {name}")
        dependencies[name] = "service_started"
    for name, fields in service.children("depends_on").items():
        dependencies[name] = fields.text("condition") or "service_started"
        if dependencies[name] not in CONDITIONS:
            fields.refuse("condition", f"it is {dependencies[name]!r}", f"use one of {', '.join(CONDITIONS)}")
        if fields.flag("required") is False:
            fields.refuse("required", "every dependency is required")
        fields.ignore("restart")
        fields.finish()
    return dependencies


def _parse_port(service: Fields, item: Any) -> tuple[int, int]:
    """Returns the service's port and the host's."""
    if isinstance(item, str):
        ports, _, protocol = item.partition("/")
        *host, target = ports.split(":")
        item = {"target": target, "published": host[-1] if host else None, "protocol": protocol}
    fields = Fields(item, service.name_of("ports"))
    if fields.text("protocol") not in (None, "tcp"):
        service.refuse("ports", "only TCP can be published")
    fields.ignore("app_protocol", "host_ip", "mode", "name")
    pair = (fields.integer("target") or 0, fields.integer("published") or 0)
    fields.finish()
    return pair


def _check_names(service: Service) -> None:
    for key, name in (("hostname", service.hostname), ("container_name", service.container_name)):
        if name not in (None, service.name):
            raise ComposeError(
                f"sandboxctl cannot honour `services.{service.name}.{key}`: a sandbox has only one host name",
                f"remove it, and connect to {service.name}",
            )


def _check_dependencies(services: Mapping[str, Service]) -> None:
    for service in services.values():
        if unknown := service.dependencies.keys() - services.keys():
            raise ComposeError(f"{service.name} depends on {min(unknown)}, which is not a service", "correct its name")
    try:
        TopologicalSorter({name: service.dependencies for name, service in services.items()}).prepare()
    except CycleError as error:
        raise ComposeError(f"`depends_on` has a cycle: {', '.join(error.args[1])}", "remove one dependency") from None


def _check_named_volumes(services: Mapping[str, Service]) -> None:
    users: dict[str, str] = {}
    for service in services.values():
        for name in filter(None, (volume.name for volume in service.volumes)):
            if name in users:
                raise ComposeError(
                    f"sandboxctl cannot honour `services.{service.name}.volumes`: {users[name]} also uses {name}, and "
                    "sandboxes share no files",
                    "pass the data over the network",
                )
            users[name] = service.name
