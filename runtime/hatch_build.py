"""Add the package to onnxpress-runtime. In a clone it lies above this folder, and in an sdist inside it."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SharedSource(BuildHookInterface):
    def initialize(self, version, build_data):
        root, is_sdist = Path(self.root), self.target_name == "sdist"
        top = root if (root / "PKG-INFO").is_file() else root.parent
        build_data["force_include"][str(top / "src/onnxpress")] = "src/onnxpress" if is_sdist else "onnxpress"
        build_data["force_include"][str(top / "LICENSE")] = "LICENSE" if is_sdist else "onnxpress/LICENSE"
