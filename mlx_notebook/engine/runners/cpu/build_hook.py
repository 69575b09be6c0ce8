"""Puts the compiled CPU kernels in Linux wheels. Only hatchling imports this."""

import platform
import runpy
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).parent
compiler = runpy.run_path(str(HERE / "compiler.py"))


class KernelsHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        # ziglang is a C compiler that pip can install, so a machine needs nothing but Python.
        return ["ziglang"] if sys.platform == "linux" and not compiler["find_compiler"]() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            return
        try:
            libraries = [compiler["build"](HERE, form) for form in compiler["FORMS"].get(platform.machine(), ())]
        except OSError as error:
            self.app.display_warning(f"Installing without the tuned CPU path: {error}")
            return
        build_data["artifacts"] += [library.relative_to(self.root).as_posix() for library in libraries]
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-linux_{platform.machine()}"
