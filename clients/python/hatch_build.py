"""Generates the client's stubs whenever a wheel is built."""

import runpy
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Generate(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data["dependencies"] += runpy.run_path(f"{self.root}/generate.py")["generate"]()
