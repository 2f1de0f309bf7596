"""Sets a project up once, tries several fixes in forks of it, and keeps the best.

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
# A model would write these.
FIXES = ["echo $2", "echo $(($1 + $2))", "echo $(($1 > $2 ? $1 : $2))", "echo $(($1 < $2 ? $1 : $2))"]


def score(fork: sandboxctl.Sandbox, fix: str) -> int:
    with fork:
        if fork.call("edit", path="library.sh", old_string="echo $1", new_string=fix).status != "ok":
            return 0
        return fork.exec(["sh", "tests.sh"], timeout=60).stdout.count("pass")


def main() -> None:
    image = sys.argv[1] if len(sys.argv) > 1 else None
    with sandboxctl.connect().create(image=image, mode="accept_edits") as box, ThreadPoolExecutor() as threads:
        box.write_file("library.sh", LIBRARY)
        box.write_file("tests.sh", TESTS)
        scores = dict(zip(FIXES, threads.map(score, box.forks(len(FIXES)), FIXES), strict=True))
        best = max(scores, key=scores.__getitem__)
        box.call("edit", path="library.sh", old_string="echo $1", new_string=best)
        print(
            f"The best of {len(FIXES)} passes {scores[best]} of 5 tests:", box.read_file("library.sh").decode(), end=""
        )


if __name__ == "__main__":
    main()
