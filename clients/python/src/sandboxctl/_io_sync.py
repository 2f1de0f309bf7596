"""What the blocking client does in its own way. `_io_async` has the same names."""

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


def blocking(work: Callable[..., T], *arguments: Any) -> T:
    return work(*arguments)


def beside(work: Callable[[], None]) -> object:
    """Starts `work`, which must end by itself. Keep what this returns until it has."""
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def settled(value: T) -> T:
    """What a user's callback has returned."""
    return value


def requests(messages: Iterator[T]) -> Iterator[T]:
    """For messages whose making may block."""
    return messages
