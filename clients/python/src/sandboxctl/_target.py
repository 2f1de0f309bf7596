"""Which controller, and as whom."""

import ipaddress
import os
import socket
import subprocess
import threading
import weakref
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc

from .errors import SetupError

File = str | os.PathLike[str]

LOCATORS = (
    "DOCKER_CERT_PATH",
    "DOCKER_CONFIG",
    "DOCKER_HOST",
    "DOCKER_TLS_VERIFY",
    "HOME",
    "KUBECONFIG",
    "PATH",
    "RUSTUP_HOME",
)
OPTIONS = {
    "grpc.max_receive_message_length": 128 << 20,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.keepalive_time_ms": 30_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.max_metadata_size": 64 << 10,
}


class Target:
    def __init__(
        self, url: str | None, token: str | None, token_file: File | None, ca_file: File | None, team: str | None
    ):
        url, team = url or _variable("URL"), team or _variable("TEAM")
        self.is_local = url is None
        self.options: dict[str, int | str] = dict(OPTIONS)
        self.credentials: grpc.ChannelCredentials | None = None
        if team and not (team.isascii() and team.isprintable()):
            raise SetupError(f"{team!r} cannot be the name of a team", "use ASCII letters, digits, `_`, `.` and `-`")
        self._headers = {"sandboxctl-team": team} if team else {}
        self._starting = threading.Lock()
        has_tracing = find_spec("opentelemetry") and find_spec("opentelemetry.propagate")
        self._tracing: Any = import_module("opentelemetry.propagate") if has_tracing else None
        if url is not None:
            self._aim(url, token or _read(token_file or _variable("TOKEN_FILE")), ca_file or _variable("CA_FILE"))
        elif token or token_file:
            # Otherwise it would act as this machine's operator, where something less was meant.
            raise SetupError("a token is for a remote controller", "give its url too")
        else:
            self._find_own()

    def metadata(self) -> tuple[tuple[str, str], ...]:
        context: dict[str, str] = {}
        if self._tracing:
            self._tracing.inject(context)
        return (*self._headers.items(), *((name, context[name]) for name in ["traceparent"] if name in context))

    def host_env(self) -> dict[str, str]:
        """What locates this user's engine and toolchains. None of it enters a sandbox."""
        return {name: os.environ[name] for name in LOCATORS if self.is_local and os.environ.get(name)}

    def revive(self) -> None:
        """Starts this user's controller, if that is the one and none runs."""
        with self._starting:
            if self.is_local and not self._answers():
                _start_controller()

    def _aim(self, url: str, token: str | None, ca_file: File | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.path.strip("/"):
            raise SetupError("url is not a controller's address", "give https://HOST:PORT, or http://127.0.0.1:PORT")
        if not token or not (token := token.strip()).isascii() or not token.isprintable():
            raise SetupError("url needs a token", "give one from `sandboxctl token create` as token or token_file")
        if parts.scheme == "https":
            self.credentials = grpc.ssl_channel_credentials((_read(ca_file) or "").encode() or None)
        elif _is_loopback(parts.hostname):
            self.options["grpc.enable_http_proxy"] = 0
        else:
            raise SetupError(
                f"{parts.hostname} is not on loopback, so the token would travel in the clear", "use https"
            )
        self.address = parts.netloc if parts.port or parts.scheme == "https" else f"{parts.netloc}:80"
        self._headers["authorization"] = f"Bearer {token}"

    def _find_own(self) -> None:
        home, base = _variable("HOME"), Path(os.environ.get("XDG_STATE_HOME", ""))
        base = base if base.is_absolute() else Path.home() / ".local/state"
        state = Path(home, "state") if home else base / "sandboxctl"
        if not state.exists():
            _start_controller()
        if state.stat().st_uid != os.geteuid():
            raise SetupError(f"{state} is another user's", "set SANDBOXCTL_HOME to a folder of your own")
        # An address stops at 107 bytes, so it goes through the folder's descriptor.
        folder = os.open(state, os.O_PATH)
        weakref.finalize(self, os.close, folder)
        self.address = f"unix:/proc/self/fd/{folder}/controller.sock"
        # Another controller may later have the same address.
        self.options |= {"grpc.default_authority": "localhost", "grpc.use_local_subchannel_pool": 1}
        self.revive()

    def _answers(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self.address.removeprefix("unix:")) == 0


def _start_controller() -> None:
    own = {name: value for name, value in os.environ.items() if name != "SANDBOXCTL_URL"}
    try:
        command = ["sandboxctl", "token", "ls"]
        ran = subprocess.run(command, env=own, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise SetupError("no controller runs, and sandboxctl is not on PATH", "install it, or give a url") from None
    if ran.returncode != 0:
        raise SetupError(ran.stderr.strip().removeprefix("error: "))


def _variable(name: str) -> str | None:
    return os.environ.get(f"SANDBOXCTL_{name}") or None


def _read(file: File | None) -> str | None:
    try:
        return Path(file).read_text("utf-8-sig") if file else None
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read {file}: {error}", "name a file of UTF-8 text") from None


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
