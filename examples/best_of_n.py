"""Sets up a project once, tests several candidate fixes in forks of its sandbox, and applies the best one.

Usage: python examples/best_of_n.py [IMAGE]
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import sandboxctl

LIBRARY = "larger() { echo $1; }\n"
TESTS = """. ./library.sh
for case in '1 2 2' '5 3 5' '4 4 4' '-1 -2 -1' '-3 0 0'; do
  set -- $case
  [ "$(larger $1 $2)" = $3 ] && echo pass
done
"""
# In a real harness, a model would write these candidates.
FIXES = ["echo $2", "echo $(($1 + $2))", "echo $(($1 > $2 ? $1 : $2))", "echo $(($1 < $2 ? $1 : $2))"]


def apply_fix(box: sandboxctl.Sandbox, fix: str) -> sandboxctl.ToolResult:
    return box.call("edit", path="library.sh", old_string="echo $1", new_string=fix)


def score(fork: sandboxctl.Sandbox, fix: str) -> int:
    """Returns the number of tests that pass with the fix, and removes the fork."""
    with fork:
        if apply_fix(fork, fix).status != "ok":
            return 0
        result = fork.exec(["sh", "tests.sh"], timeout=60)
        return result.stdout.count("pass")


def main() -> None:
    image = sys.argv[1] if len(sys.argv) > 1 else None
    client = sandboxctl.connect()
    with client.create(image=image, mode="accept_edits") as box, ThreadPoolExecutor() as executor:
        box.write_file("library.sh", LIBRARY)
        box.write_file("tests.sh", TESTS)

        forks = box.forks(len(FIXES))
        scores = list(executor.map(score, forks, FIXES))
        best_score = max(scores)
        best_fix = FIXES[scores.index(best_score)]

        apply_fix(box, best_fix)
        library = box.read_file("library.sh").decode()
        print(f"The best of {len(FIXES)} passes {best_score} of 5 tests: {library}", end="")


if __name__ == "__main__":
    main()
