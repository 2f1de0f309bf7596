"""Maps Compose's networks to groups, in which every member reaches every other."""

from collections.abc import Mapping
from itertools import combinations

from ..errors import ComposeError
from .fields import Fields

DEFAULT = "default"


def parse_networks(top: Fields) -> dict[str, bool]:
    """Returns whether each network is internal."""
    is_internal = {DEFAULT: False}
    for name, fields in top.children("networks").items():
        if fields.text("driver") not in (None, "bridge"):
            fields.refuse("driver", "a group is like a bridge network")
        is_internal[name] = bool(fields.flag("internal"))
        fields.ignore("labels")
        fields.finish()
    return is_internal


def parse_service_networks(name: str, service: Fields, known: Mapping[str, bool]) -> frozenset[str]:
    mode = service.text("network_mode")
    networks = service.children("networks")
    if mode == "none":
        return frozenset()
    if mode not in (None, "bridge"):
        service.refuse(
            "network_mode", f"it is {mode!r}, and a sandbox has a network of its own", "remove it, or use none"
        )
    for network, fields in networks.items():
        if network not in known:
            raise ComposeError(f"`{fields.path}` names no network", "declare it under the top-level `networks`")
        if set(fields.texts("aliases")) - {name}:
            fields.refuse("aliases", "a sandbox has only one host name", f"remove it, and connect to {name}")
        fields.finish()
    return frozenset(networks or [DEFAULT])


def assign_groups(networks: Mapping[str, frozenset[str]]) -> dict[str, int]:
    """Numbers the sets of services that share networks. Refuses a set in which two must not reach each other."""
    reachable = {name: frozenset(other for other in networks if networks[name] & networks[other]) for name in networks}
    for name, peers in reachable.items():
        for first, second in combinations(sorted(peers), 2):
            if second not in reachable[first]:
                raise ComposeError(
                    f"sandboxctl cannot honour `networks`: {name} reaches {first} and {second}, which must not reach "
                    "each other, and a sandbox is in only one group",
                    "put them on one network",
                )
    groups = list(dict.fromkeys(peers for peers in reachable.values() if len(peers) > 1))
    return {name: number for number, members in enumerate(groups) for name in members}
