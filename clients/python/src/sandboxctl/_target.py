"""Resolves the controller's address and the client's credentials, and starts a local controller if necessary."""

import ipaddress
import os
import socket
import threading
import weakref
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc

from . import _program
from .errors import SetupError

StrPath = str | os.PathLike[str]

HOST_ENV_NAMES = (
    "DOCKER_CERT_PATH",
    "DOCKER_CONFIG",
    "DOCKER_HOST",
    "DOCKER_TLS",
    "DOCKER_TLS_VERIFY",
    "HOME",
    "JAVA_HOME",
    "KUBECONFIG",
    "PATH",
    "RUSTUP_HOME",
)
CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": 128 << 20,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.keepalive_time_ms": 30_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.max_metadata_size": 64 << 10,
}


class Target:
    """The controller to connect to: a remote one if there is a URL, and otherwise the current user's local one."""

    address: str

    def __init__(
        self, url: str | None, token: str | None, token_file: StrPath | None, ca_file: StrPath | None, team: str | None
    ):
        url = url or _getenv("SANDBOXCTL_URL")
        team = team or _getenv("SANDBOXCTL_TEAM")
        self.is_local = url is None
        self.options: dict[str, int | str] = dict(CHANNEL_OPTIONS)
        self.credentials: grpc.ChannelCredentials | None = None
        self._headers: dict[str, str] = {}
        if team:
            if not _is_valid_header_value(team):
                raise SetupError(f"{team!r} is not a valid team name", "use ASCII letters, digits, `_`, `.` and `-`")
            self._headers["sandboxctl-team"] = team
        self._start_lock = threading.Lock()
        self._trace_propagator = _import_trace_propagator()

        if url is not None:
            token = token or _read_text(token_file or _getenv("SANDBOXCTL_TOKEN_FILE"))
            self._configure_remote(url, token, ca_file or _getenv("SANDBOXCTL_CA_FILE"))
        elif token or token_file:
            # Ignoring the token would connect as the local operator, with more rights than the caller intended.
            raise SetupError("a token was given without a url", "pass the url of the controller that issued the token")
        else:
            self._configure_local()

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """Returns the headers for one request."""
        headers = dict(self._headers)
        if self._trace_propagator:
            trace_context: dict[str, str] = {}
            self._trace_propagator.inject(trace_context)
            if "traceparent" in trace_context:
                headers["traceparent"] = trace_context["traceparent"]
        return tuple(headers.items())

    def host_env(self) -> dict[str, str]:
        """Returns the variables that locate this user's engine and toolchains. They never enter a sandbox."""
        if not self.is_local:
            return {}
        return {name: os.environ[name] for name in HOST_ENV_NAMES if os.environ.get(name)}

    def ensure_running(self) -> None:
        """Starts the local controller if it is not running. Does nothing for a remote controller."""
        with self._start_lock:
            if self.is_local and not self._is_listening():
                _start_controller()

    def _configure_remote(self, url: str, token: str | None, ca_file: StrPath | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.path.strip("/"):
            raise SetupError("url is not a valid controller URL", "use https://HOST:PORT, or http://127.0.0.1:PORT")

        token_hint = "pass the output of `sandboxctl token create` as token, or save it to a file and pass token_file"
        if not token:
            raise SetupError("url needs a token", token_hint)
        token = token.strip()
        if not _is_valid_header_value(token):
            raise SetupError("the token contains characters that are not printable ASCII", token_hint)

        if parts.scheme == "https":
            ca_pem = _read_text(ca_file)
            self.credentials = grpc.ssl_channel_credentials(ca_pem.encode() if ca_pem else None)
        elif _is_loopback(parts.hostname):
            self.options["grpc.enable_http_proxy"] = 0
        else:
            message = f"{parts.hostname} is not on loopback, so http would send the token unencrypted"
            raise SetupError(message, "use https")

        self.address = parts.netloc
        if not parts.port and parts.scheme == "http":
            # gRPC's default port is 443, even without TLS.
            self.address += ":80"
        self._headers["authorization"] = f"Bearer {token}"

    def _configure_local(self) -> None:
        state_dir = _state_dir()
        if not state_dir.exists():
            _start_controller()
        if state_dir.stat().st_uid != os.geteuid():
            hint = "run as that user, or set SANDBOXCTL_HOME to a directory of your own"
            raise SetupError(f"{state_dir} belongs to another user", hint)

        # A Unix socket's path is limited to 107 bytes, so reach the socket through a descriptor of its directory.
        state_fd = os.open(state_dir, os.O_PATH)
        weakref.finalize(self, os.close, state_fd)
        self.address = f"unix:/proc/self/fd/{state_fd}/controller.sock"
        self.options["grpc.default_authority"] = "localhost"
        # The descriptor's number may later be reused for another controller, so do not share connections by address.
        self.options["grpc.use_local_subchannel_pool"] = 1
        self.ensure_running()

    def _is_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self.address.removeprefix("unix:")) == 0


def _state_dir() -> Path:
    if home := _getenv("SANDBOXCTL_HOME"):
        return Path(home, "state")
    base = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not base.is_absolute():
        base = Path.home() / ".local/state"
    return base / "sandboxctl"


def _start_controller() -> None:
    """Runs a read-only CLI command, because the CLI starts the local controller on demand."""
    _program.run(["token", "ls"], "start a controller")


def _import_trace_propagator() -> Any:
    """Returns the module `opentelemetry.propagate`, or None if it is not installed."""
    if find_spec("opentelemetry") and find_spec("opentelemetry.propagate"):
        return import_module("opentelemetry.propagate")
    return None


def _getenv(name: str) -> str | None:
    """Treats an empty variable as unset."""
    return os.environ.get(name) or None


def _read_text(path: StrPath | None) -> str | None:
    if not path:
        return None
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read {path}: {error}", "pass the path of a readable UTF-8 text file") from None


def _is_valid_header_value(value: str) -> bool:
    return value.isascii() and value.isprintable()


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
