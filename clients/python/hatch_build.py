"""A Hatch build hook that runs generate.py whenever a wheel is built."""

import runpy
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GenerateHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        generate = runpy.run_path(f"{self.root}/generate.py")["generate"]
        requirements = generate()
        build_data["dependencies"] += requirements
