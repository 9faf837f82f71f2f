import os

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", GLOO_SOCKET_IFNAME="lo")
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers take a core each
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _own_caches(tmp_path_factory):
    for name in ("QAT_CACHE", "HF_DATASETS_CACHE"):
        os.environ[name] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _short_generations():
    """A random model never ends an answer, and every run's report would wait for it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("qat.reports.reporting._GENERATED_TOKENS", (12, 12))
        yield


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def tokenizer():
    import tiny

    return tiny.tokenizer()


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    import tiny

    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text("\n".join(tiny.sentences(500)), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer):
    import tiny

    folder = tmp_path_factory.mktemp("llama")
    tiny.model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def run_settings(model_folder, text_file, tmp_path):
    """A run of a second or two."""
    return {
        "model": str(model_folder),
        "data": str(text_file),
        "output": str(tmp_path / "run"),
        "seq_len": 32,
        "batch_size": 4,
        "steps": 6,
        "calibration_tokens": 512,
        "mix": 0,
        "eval_windows": 4,
        "mixed_precision": "no",
    }
