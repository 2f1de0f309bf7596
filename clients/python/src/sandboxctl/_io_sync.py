"""The I/O primitives of the blocking client. `_io_async` defines the same names for the asyncio client."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc

from ._target import Target

T = TypeVar("T")
sleep = time.sleep


def open_channel(target: Target) -> grpc.Channel:
    options = list(target.options.items())
    if target.credentials:
        return grpc.secure_channel(target.address, target.credentials, options)
    return grpc.insecure_channel(target.address, options)


def run_blocking(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


def spawn(function: Callable[[], None]) -> object:
    """Runs `function` in a thread. Nothing cancels the thread, so `function` must finish by itself."""
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def maybe_await(value: T) -> T:
    return value


def request_stream(messages: Iterator[T]) -> Iterator[T]:
    return messages
