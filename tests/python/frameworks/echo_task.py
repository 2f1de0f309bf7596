"""An Inspect task of short samples that need no model. Each gets a file, runs one command, and reads the result."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import solver
from inspect_ai.util import sandbox


@solver
def shout():
    async def solve(state, generate):
        await sandbox().exec(["sh", "-c", "tr a-z A-Z <question >answer"])
        state.output.completion = await sandbox().read_file("answer")
        return state

    return solve


@task
def echo(samples=200):
    dataset = [Sample("Shout", target=f"WORD{index}", files={"question": f"word{index}"}) for index in range(samples)]
    return Task(dataset=dataset, solver=shout(), scorer=match(), sandbox="docker")
