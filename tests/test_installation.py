"""Everything runs with no compiler, apex or Triton."""

import os
import subprocess
import sys
from pathlib import Path

from workers import flags

ROOT = Path(__file__).parents[1]
BARE = """
import sys
kernels = (f"qat.qtypes.kernels._{name}" for name in ("baseline", "avx2", "avx512"))
sys.modules.update(dict.fromkeys(("triton", "apex", "torchao", *kernels)))  # imports now fail
import qat
raise SystemExit(qat.main())
"""


def test_the_build_goes_on_without_a_compiler(tmp_path):
    places = [f"--build-{kind}={tmp_path / kind}" for kind in ("lib", "temp")]
    missing = dict.fromkeys(("CC", "CXX"), str(tmp_path / "no-compiler"))
    done = subprocess.run(
        [sys.executable, "setup.py", "build_ext", *places],
        cwd=ROOT,
        env=os.environ | missing,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "no-compiler" in done.stderr, done.stderr
    assert not list(tmp_path.rglob("*.so"))


def test_a_run_needs_no_kernel_apex_or_triton(run_settings):
    settings = run_settings | {"inputs": "nvfp4", "grads": "nvfp4:sr", "sparsity": 0.2, "steps": 2}
    command = [sys.executable, "-c", BARE, *flags(settings | {"export": "packed"})]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stderr.count("slower reference") == 1 and "Won back" in done.stdout
