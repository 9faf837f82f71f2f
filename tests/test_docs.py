"""The manual's code runs, on a small model, and its links and flags exist."""

import importlib
import inspect
import json
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import pytest
from safetensors.torch import load_file

import qat
import tiny
from qat.cli.parsing import parse
from qat.exporters import EXPORTERS
from qat.methods import METHODS
from qat.structure.families import FAMILIES
from qat.tasks import TASKS
from samples import forget_formats

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ARCHITECTURE = ROOT / "docs/architecture.md"
ENTRY_POINTS = {
    "recipes/llama_qat.py": ["train"],
    "recipes/resnet_qat.py": ["classify"],
    "scripts/fast_forward_eval.py": ["eval"],
    "scripts/calibrate_sparsity.py": ["calibrate", "sparsity"],
    "scripts/calibrate_mixfp.py": ["calibrate", "mixfp"],
}


def fenced(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    for line in "".join(fenced(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        for index, word in enumerate(words):
            if word in ENTRY_POINTS or (index == 0 and word == "qat"):
                yield ENTRY_POINTS.get(word, []) + words[index + 1 :]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if fenced(p, "python") and p != ARCHITECTURE], ids=lambda p: p.name
)
def test_examples_run(page, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("qat.fusion.policies._POLICIES", {})
    families, scope = FAMILIES.copy(), {"__name__": "example"}
    try:
        for code in fenced(page, "python"):
            exec(code.replace("HuggingFaceTB/SmolLM2-135M", str(model_folder)), scope)
    finally:
        FAMILIES[:] = families
        forget_formats()
    assert scope.keys() & {"model", "packed"}


def test_the_readme_ends_in_files_that_runtimes_take(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = zip(tiny.sentences(60), tiny.sentences(60, 1), strict=True)
    turns = (
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs
    )
    Path("chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in turns))
    for command in commands(ROOT / "README.md"):
        short = ["--seq-len=100"]
        if command[0] == "train":
            short += ["--steps=2", "--calibration-tokens=400", "--eval-windows=2"]
        assert qat.main([*command, f"--model={model_folder}", *short]) == 0
    files = re.findall(r"(?:llama-cli -m|vllm serve|-f) (runs/\S+)", PAGES[0].read_text())
    assert len(files) == 3 and all(Path(file).exists() for file in files)


def test_a_method_a_task_and_an_exporter_take_a_file_and_a_row(run_settings, monkeypatch):
    rows = re.findall(r'`\("(.+?)", "(.+?)"\)` in `(\w+)`', ARCHITECTURE.read_text())
    tables = {"METHODS": METHODS, "TASKS": TASKS, "EXPORTERS": EXPORTERS}
    for (name, place, table), code in zip(rows, fenced(ARCHITECTURE, "python"), strict=True):
        module = ModuleType(place.partition(":")[0])
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(code, vars(module))
        monkeypatch.setattr(tables[table], "rows", [(name, place), *tables[table].rows])
    given = {"weights": "int2", "stages": "train,clip", "task": "last-token", "export": "plain"}
    metrics = qat.train(**run_settings | given)
    assert metrics["stages"]["clip"]["kl"] != metrics["rounded"]["kl"]
    assert metrics["trained"]["tokens"] <= run_settings["eval_windows"]
    assert len(load_file(Path(run_settings["output"], "rounded.safetensors"))) == 14


def test_public_functions_document_their_arguments():
    for function in filter(inspect.isfunction, (getattr(qat, name) for name in qat.__all__)):
        for name in inspect.signature(function).parameters:
            assert f"{name}: " in function.__doc__.partition("Args:")[2], (function, name)


@pytest.mark.parametrize("page", ["plans.md", "custom-formats.md"])
def test_the_example_plan_applies(page, tmp_path, request):
    request.addfinalizer(forget_formats)
    (tmp_path / "plan.yaml").write_text(fenced(ROOT / "docs" / page, "yaml")[0])
    assert len(qat.prepare(tiny.model(), tmp_path / "plan.yaml").changed) == 14


def test_command_lines_parse(monkeypatch):
    class Parsed(Exception):
        pass

    def only_parse(*args, **kwargs):
        raise Parsed(parse(*args, **kwargs))

    monkeypatch.chdir(ROOT)
    found = [words for page in PAGES for words in commands(page)]
    assert len(found) > 15
    for name, *arguments in found:
        module = importlib.import_module(f"qat.cli.{name}")
        monkeypatch.setattr(module, "parse", only_parse)
        with pytest.raises(Parsed):
            module.run(arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / target).read_text(errors="ignore")
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, (target, anchor)
