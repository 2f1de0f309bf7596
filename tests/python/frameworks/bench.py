"""Times the Python client and the Inspect provider against their baselines. `tests/bench python` runs it."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sandboxctl
from inspect_ai.log import read_eval_log

ROUNDS = 9
IMAGE = "sandboxd-test/debian:2"


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(name, ours, baseline_name, baseline):
    """Alternates between the two, and prints their medians. Each takes the number of the round."""
    pairs = [(seconds(lambda n=n: ours(n)), seconds(lambda n=n: baseline(n))) for n in range(ROUNDS)]
    own, other = (statistics.median(times) * 1000 for times in zip(*pairs, strict=True))
    print(f"| {name} | {own:,.0f} ms | {baseline_name}: {other:,.0f} ms | {own / other:.2f} |")


def run(*command, **options):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)


def write_directly(directory, files):
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def bench_files(scratch):
    tree = {f"d{index // 100}/f{index}": os.urandom(200 + index % 1800) for index in range(20_000)}
    write_directly(scratch / "tree", tree)
    small = dict(list(tree.items())[:1000])
    print("| Operation | Python | Baseline | Ratio |\n|---|---|---|---|")
    with sandboxctl.connect().create() as box:
        compare(
            "Upload 20,000 files",
            lambda n: box.upload(scratch / "tree", f"python{n}"),
            "`cp`",
            lambda n: run("sandboxctl", "cp", scratch / "tree", f"{box.id}:cli{n}"),
        )
        compare(
            "Download 20,000 files",
            lambda n: box.download("python0", scratch / f"python{n}"),
            "`cp`",
            lambda n: run("sandboxctl", "cp", f"{box.id}:python0", scratch / f"cli{n}"),
        )
        compare(
            "Write 1,000 files from memory",
            lambda n: box.write_files({f"small{n}/{name}": content for name, content in small.items()}),
            "on the host",
            lambda n: write_directly(scratch / f"small{n}", small),
        )


def bench_inspect(scratch):
    task = scratch / "task"
    task.mkdir()
    shutil.copy(Path(__file__).with_name("echo_task.py"), task)
    (task / "Dockerfile").write_text(f"FROM {IMAGE}\nENTRYPOINT []\n")
    run("sandboxctl", "image", "import", IMAGE)

    def evaluate(provider, backend, samples):
        logs = Path(tempfile.mkdtemp(dir=scratch))
        options = [
            "--sandbox",
            provider,
            "--model",
            "none",
            "--display",
            "none",
            "--log-dir",
            logs,
            f"-Tsamples={samples}",
        ]
        command = [Path(sys.executable).with_name("inspect"), "eval", "echo_task.py", *options]
        elapsed = seconds(lambda: run(*command, cwd=task, env=os.environ | {"SANDBOXCTL_BACKEND": backend}))
        log = read_eval_log(next(logs.iterdir()), header_only=True)
        assert log.results.scores[0].metrics["accuracy"].value == 1, log.error
        return elapsed

    print("\n| Inspect provider | 1 sample | 200 samples |\n|---|---|---|")
    providers = [("sandboxctl", "local"), ("local", ""), ("sandboxctl", "docker")]
    engine = subprocess.check_output(["docker", "version", "--format", "{{.Server.Version}}"], text=True).strip()
    if int(engine.split(".")[0]) >= 24:
        providers.append(("docker", ""))
    else:
        print(f"| `docker` needs a newer engine than {engine} | | |")
    for provider, backend in providers:
        # The first run builds the image.
        _, one, many = (evaluate(provider, backend, samples) for samples in (1, 1, 200))
        print(f"| `{provider}`{backend and f' on `{backend}`'} | {one:.1f} s | {many:.1f} s |", flush=True)


def main():
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        os.environ.update(SANDBOXCTL_HOME=str(scratch / "home"), XDG_DATA_HOME=str(scratch / "data"))
        try:
            for part in sys.argv[1:] or ["files", "inspect"]:
                {"files": bench_files, "inspect": bench_inspect}[part](scratch)
        finally:
            run("sandboxctl", "stop")


if __name__ == "__main__":
    main()
