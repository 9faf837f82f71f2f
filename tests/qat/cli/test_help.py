"""What the command line says: its help, its suggestions, and the names that it takes."""

import re
import shlex
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version

import pytest
import torch

import qat
import tiny
from qat.cli import formats
from qat.cli.command_line import COMMANDS
from qat.cli.parsing import parse
from qat.config.base import as_flags, flag_of
from qat.config.machine import Machine
from qat.config.planning import Planning
from qat.config.resolve import resolve
from qat.config.settings import FormatSettings, TrainSettings
from qat.config.source import SourceModel


def printed(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        qat.main(arguments)
    assert ended.value.code == 0
    return capsys.readouterr().out


def commands_in(text):
    """The lines that run `qat`, as lists of words."""
    lines = re.findall(r"^ *qat ([a-z].*)", text.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def check_parses(words, monkeypatch):
    class Parsed(BaseException):
        pass

    def parse_and_stop(*arguments, **keywords):
        parse(*arguments, **keywords)
        raise Parsed

    monkeypatch.setattr(import_module(f"qat.cli.{words[0]}"), "parse", parse_and_stop)
    with pytest.raises(Parsed):
        qat.main([*words, "--traceback"])


def test_version(capsys):
    assert printed(capsys, "--version") == f"qat {version('qat-toolkit')}\n"


@pytest.mark.parametrize(
    "line, status, said",
    [("formats", 0, "mxfp4_moe"), ("train --dry-run --stpes 1", 1, "--steps"), ("data -h", 0, "")],
)
def test_a_quick_exit_keeps_the_status_and_the_output(line, status, said):
    words = [sys.executable, "-m", "qat", *line.split()]
    process = subprocess.run(words, capture_output=True, text=True)
    assert process.returncode == status and said in process.stdout + process.stderr


def test_the_help_leads_with_a_dozen_flags_and_has_each_once(capsys):
    text = printed(capsys, "train", "--help")
    flags = re.findall(r"^  (--[a-z-]+)", text.replace("[no-]", ""), re.MULTILINE)
    assert sorted(flags) == sorted(
        map(flag_of, [*TrainSettings.model_fields, "config", "traceback"])
    )
    jobs, _, rest = text.partition("Common flags:")
    assert len(commands_in(jobs)) >= 3
    assert rest.partition("\n\n")[0].count("\n  --") == 12, "give a new flag its group"


def test_each_example_is_accepted(capsys, monkeypatch):
    texts = [printed(capsys, command, "--help") for command in COMMANDS]
    texts.append(printed(capsys))
    examples = [words for text in texts for words in commands_in(text) if words[0] in COMMANDS]
    assert len(examples) > 20
    for words in examples:
        check_parses(words, monkeypatch)


@pytest.mark.parametrize("extra", [{}, {"finetune": True}, {"train_tokens": "2M"}], ids=str)
def test_a_stated_default_is_the_one_used(extra, run_settings, capsys):
    text = printed(capsys, "train", "--help").replace("[no-]", "")
    given = {name: run_settings[name] for name in ("model", "data", "output")} | extra
    settings = TrainSettings.checked(given | {"seq_len": 32})
    machine = Machine(torch.device("cpu"), 2**34)
    used = resolve(settings, SourceModel(settings), machine).settings.model_dump()

    stated = {}
    for entry in text.split("\n  --")[1:]:
        match = re.search(r"\(default: (\S+)\)", " ".join(entry.split()))
        if match and match[1] not in ("auto", "on"):
            stated[entry.split()[0].replace("-", "_")] = match[1]
    assert len(stated) > 12 and not stated.keys() & {"steps", "mix"}
    for name in stated.keys() - given.keys():
        assert as_flags({name: used[name]})[1] == stated[name], name


@pytest.mark.parametrize(
    "line, advice",
    [
        ("train --learning-rate 1e-4", "Did you mean --lr?"),
        ("train --learnig_rate=1e-4", "Did you mean --lr?"),
        ("train --activations int8", "Did you mean --inputs?"),
        ("train --max_seq_length 8", "Did you mean --seq-len?"),
        ("train --format gguf", "Did you mean --export?"),
        ("export run --export gguf", "Did you mean --format?"),
        ("train --batch 8", "Did you mean --batch-size?"),
        ("train --bits 4", "such as int4g32"),
        ("train --warmup-steps 10", "a share of the steps"),
        ("train --lora-alpha 32", "`qat train --help` lists its flags"),
        ("chat run --learning-rate 1", "`qat chat --help` lists its flags"),
        ("train Qwen/Qwen3-0.6B", "give it as --model"),
        ("train --finetune true", "--finetune is a switch"),
        ("data --model m", "--data is required"),
        ("export run --format mlx,onnx --output out", "name one"),
        ("train --exclude a b", "with commas"),
    ],
)
def test_a_wrong_word_gets_advice_that_fits(line, advice, capsys):
    assert qat.main(line.split()) == 1
    assert advice in capsys.readouterr().err


def test_other_tools_names_for_commands_and_keywords(capsys):
    with pytest.raises(SystemExit):
        qat.main(["quantize"])
    assert "Did you mean `qat train`?" in capsys.readouterr().err
    with pytest.raises(ValueError, match="Did you mean 'output'"):
        qat.train(output_dir="run")
    with pytest.raises(ValueError, match="take uint4g128"):
        qat.prepare(tiny.model(), "W4A16_ASYM")


def planned(**settings):
    model = tiny.model(hidden_size=256, intermediate_size=256)
    return Planning(FormatSettings(**settings)).apply(model).changed


@pytest.mark.parametrize("name", ["Q4_K_M", "w4a16", "w4a8", "int4g32", "nvfp4-training"])
def test_weights_and_plan_take_the_same_names(name):
    assert planned(weights=name) == planned(plan=name) != planned()


def test_other_formats_go_with_a_preset_but_not_with_a_mix():
    assert planned(weights="w4a16", inputs="fp8") == planned(weights="int4g128", inputs="fp8")
    assert set(planned(weights="q4_k").values()) == {qat.LayerSpec("q4_k")}
    with pytest.raises(ValueError, match="leave out --inputs"):
        planned(weights="q4_k_m", inputs="int8")
    with pytest.raises(ValueError, match="give it as --weights"):
        planned(inputs="w8a8")


def test_the_listing_of_formats_is_what_is_measured(capsys):
    assert qat.main(["formats", "--device", "cpu"]) == 0
    advice = "run: qat formats --device cpu > qat/cli/formats.txt"
    measured = capsys.readouterr().out
    listed = formats.LISTING.read_text()
    error = re.compile(r"\d\.\d\de[-+]\d\d$", re.MULTILINE)
    assert error.sub("", listed) == error.sub("", measured), advice
    errors = [[float(value) for value in error.findall(text)] for text in (listed, measured)]
    assert errors[0] == pytest.approx(errors[1], rel=0.02), advice
