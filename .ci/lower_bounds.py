"""Prints the oldest version that pyproject.toml allows of each dependency, for pip."""

import sys
import tomllib
from pathlib import Path

EXTRAS = ("gguf", "compressed-tensors", "peft", "8bit")
# An older torch for Linux comes with several gigabytes of CUDA libraries.
NOT_LOWERED = ("torch",)

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
requirements = list(project["dependencies"])
for extra in EXTRAS:
    requirements += project["optional-dependencies"][extra]
for requirement in requirements:
    name, version = requirement.split(">=")
    if name not in NOT_LOWERED:
        sys.stdout.write(f"{name}=={version}\n")
