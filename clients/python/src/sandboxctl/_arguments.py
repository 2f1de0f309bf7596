"""Checks the arguments for which protobuf's own errors would not name the cause."""

from collections.abc import Mapping, Sequence

from ._proto.sandboxctl.v1 import sandbox_pb2


def require_strings(**mappings: Mapping[str, str] | None) -> None:
    for parameter, mapping in mappings.items():
        for key, value in (mapping or {}).items():
            if not isinstance(key, str) or not isinstance(value, str):
                raise TypeError(
                    f"the keys and values of {parameter} must be strings, but {key!r} maps to "
                    f"{type(value).__name__}: convert it with str()"
                )


def require_lists(**sequences: Sequence[object] | None) -> None:
    """Refuses a string, which would otherwise be taken as a list of its characters."""
    for parameter, sequence in sequences.items():
        if isinstance(sequence, str):
            raise TypeError(f"{parameter} must be a list, not a string")


def host_restriction(hosts: Sequence[str] | None) -> sandbox_pb2.HostRestriction | None:
    require_lists(only_hosts=hosts)
    return None if hosts is None else sandbox_pb2.HostRestriction(hosts=hosts)
