"""Searches a tree of commands for a way to reach a goal, with forks for breadth and rollback for backtracking.

Each node is a snapshot. A few forks serve as workers: one rolls back to a node, runs a command, and saves the result as a
new node. In a real harness, a model would propose the commands and a test suite would score the result.

Usage: python examples/tree_search.py [IMAGE]
"""

import heapq
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import sandboxctl

START = 2
GOAL = 31
ACTIONS = {
    "double": "echo $(($(cat number) * 2)) >number",
    "add 3": "echo $(($(cat number) + 3)) >number",
}
# A snapshot with a lease is deleted soon after this program ends, even if it is killed.
SNAPSHOT_LEASE_SECONDS = 60


@dataclass(order=True)
class Node:
    depth: int
    number: int
    path: list[str]
    snapshot: sandboxctl.Snapshot = field(compare=False)


def expand(parent: Node, worker: sandboxctl.Sandbox, action: str) -> Node:
    """Tries one action on the files of `parent`, whatever the worker did before."""
    worker.rollback(parent.snapshot)
    worker.exec(ACTIONS[action], timeout=60).check()
    number = int(worker.read_file("number"))
    return Node(parent.depth + 1, number, [*parent.path, action], worker.snapshot(lease=SNAPSHOT_LEASE_SECONDS))


def search(root: Node, workers: list[sandboxctl.Sandbox]) -> Node | None:
    """Expands the shallowest node first, so the first path to the goal is a shortest one."""
    frontier = [root]
    seen = {root.number}
    with ThreadPoolExecutor() as executor:
        while frontier:
            for child in executor.map(partial(expand, heapq.heappop(frontier)), workers, ACTIONS):
                if child.number == GOAL:
                    return child
                if child.number < GOAL and child.number not in seen:
                    seen.add(child.number)
                    heapq.heappush(frontier, child)
    return None


def main() -> None:
    image = sys.argv[1] if len(sys.argv) > 1 else None
    with sandboxctl.connect() as client, client.create(image=image) as box, ExitStack() as cleanup:
        box.write_file("number", f"{START}\n")
        root = Node(0, START, [], box.snapshot(lease=SNAPSHOT_LEASE_SECONDS))
        workers = [cleanup.enter_context(fork) for fork in box.forks(len(ACTIONS), labels={"role": "worker"})]

        best = search(root, workers)
        if best is None:
            sys.exit(f"No path leads to {GOAL}")
        box.rollback(best.snapshot)
        print(f"Found in {best.depth} steps: {', '.join(best.path)}")
        print(f"The first sandbox now has the number {int(box.read_file('number'))}")


if __name__ == "__main__":
    main()
