"""A Hatch build hook that runs generate.py whenever a wheel is built.

`packaging/build` sets two variables to get a platform wheel: SANDBOXCTL_WHEEL_PROGRAM is the program to include, and
SANDBOXCTL_WHEEL_PLATFORM is the wheel's platform tag.
"""

import os
import runpy
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GenerateHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        generate = runpy.run_path(f"{self.root}/generate.py")["generate"]
        requirements = generate()
        build_data["dependencies"] += requirements
        if program := os.environ.get("SANDBOXCTL_WHEEL_PROGRAM"):
            build_data["shared_scripts"] = {program: "sandboxctl"}
            build_data["tag"] = f"py3-none-{os.environ['SANDBOXCTL_WHEEL_PLATFORM']}"
            build_data["pure_python"] = False
