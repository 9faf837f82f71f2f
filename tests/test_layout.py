"""What the lowest and the highest tiers may import. import-linter holds the order of the rest."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import qat

ROOT = Path(__file__).parents[1]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


@pytest.mark.parametrize(
    "files, allowed",
    [
        ("qtypes/**/*.py", ("torch", "triton", "qat.qtypes")),
        ("layers/**/*.py", ("torch", "qat.qtypes", "qat.layers")),
        ("recipes/*.py", ()),
        ("scripts/*.py", ()),
    ],
)
def test_imports_run_one_way(files, allowed):
    paths = list(ROOT.glob(files))
    assert paths
    for path in paths:
        for name in imports(path):
            standard = name.partition(".")[0] in sys.stdlib_module_names
            assert standard or name.startswith(allowed) or (name == "qat" and not allowed), (
                path,
                name,
            )


def test_every_module_is_installed(tmp_path):
    command = [sys.executable, "setup.py", "-q", "build_py", f"--build-lib={tmp_path}"]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    sources = {path.relative_to(ROOT) for path in ROOT.glob("qat/**/*.py")}
    for folder in ("qtypes", "layers"):
        sources |= {"qat" / path.relative_to(ROOT) for path in ROOT.glob(f"{folder}/**/*.py")}
    assert {path.relative_to(tmp_path) for path in tmp_path.rglob("*.py")} == sources


def test_every_public_name_is_documented():
    reference = (ROOT / "docs/api.md").read_text()
    assert not {path.name for path in (ROOT / "qat").iterdir()} & set(qat.__all__)
    assert [name for name in qat.__all__ if f"`{name}" not in reference] == []
