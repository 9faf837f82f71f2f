"""`--push-to-hub`, against a stand-in for the Hub on 127.0.0.1."""

import shlex

import pytest
import stand_in_hub
import transformers

import qat
from qat.exporters.record import files_in


@pytest.fixture
def hub(monkeypatch):
    with stand_in_hub.serving(monkeypatch) as server:
        yield server


@pytest.fixture(scope="module")
def saved(model_folder, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "model"
    net = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    qat.prepare(net, qat.LayerSpec("int4g32"))
    qat.save(net, folder, tokenizer=tokenizer)
    return folder


def export(*words):
    return qat.main(["export", *map(str, words)])


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files_in(folder)}


def test_a_new_repository_is_private_and_gets_only_the_export(hub, saved, tmp_path, capsys):
    assert export(saved, "--output", tmp_path) == 0
    (tmp_path / "secrets.txt").write_text("mine")
    assert export(saved, "--output", tmp_path, "--overwrite", "--push-to-hub", "small") == 0
    files = contents(tmp_path)
    assert files.pop("secrets.txt") and "model.safetensors" in files
    assert hub.repos == {"ada/small": {"private": True, "files": files}}
    assert f"{hub.url}/ada/small" in capsys.readouterr().out


def test_it_is_public_if_that_is_asked_for(hub, saved, tmp_path):
    assert export(saved, "--output", tmp_path, "--push-to-hub", "lab/small", "--public") == 0
    assert hub.repos["lab/small"] == {"private": False, "files": contents(tmp_path)}


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--push-to-hub a/b/c", "takes NAME or OWNER/NAME"),
        ("--push-to-hub other/small", "writes only under ada, Lab"),
        ("--push-to-hub big/small", "writes only under ada, Lab"),
        ("--push-to-hub open", "it is public; add --public"),
        ("--push-to-hub float --public", "it is private"),
        ("--push-to-hub float", "holds a model that no export wrote"),
        ("--push-to-hub locked", "403"),
        ("--public", "--public goes with --push-to-hub"),
    ],
)
def test_a_repository_is_refused_before_the_export(flags, message, hub, saved, tmp_path, capsys):
    hub.repos["ada/open"] = {"private": False, "files": {}}
    hub.repos["ada/float"] = {"private": True, "files": {"model.safetensors": b"float"}}
    hub.repos["ada/locked"] = {"private": True, "files": {}, "locked": True}
    before = repr(hub.repos)
    assert export(saved, "--output", tmp_path / "out", *flags.split()) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists() and repr(hub.repos) == before


def test_a_login_is_refused_before_the_export(hub, saved, tmp_path, monkeypatch, capsys):
    def error():
        assert export(saved, "--output", tmp_path / "out", "--push-to-hub", "small") == 1
        return capsys.readouterr().err

    hub.role = "read"
    assert "may only read" in error()
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "Invalid user token" in error()
    monkeypatch.setattr("qat.exporters.hub.get_token", lambda: None)
    assert "hf auth login" in error()
    assert not (tmp_path / "out").exists() and not hub.repos


def test_a_failed_upload_names_the_command_that_finishes_it(hub, saved, tmp_path, capsys):
    hub.takes_large_files = False
    folder = tmp_path / "it's here"
    assert export(saved, "--output", folder, "--push-to-hub", "small", "--public") == 1
    assert hub.repos["ada/small"]["files"] == {}
    command = shlex.split(capsys.readouterr().err.rpartition("run: ")[2])
    hub.takes_large_files = True
    assert qat.main(command[1:]) == 0
    assert hub.repos["ada/small"] == {"private": False, "files": contents(folder)}


def test_a_repository_that_has_become_public_gets_nothing(hub, saved, tmp_path):
    from qat.exporters.hub import Repository

    export(saved, "--output", tmp_path)
    repository = Repository.checked("small", public=False, is_for_folder=True)
    hub.repos["ada/small"] = {"private": False, "files": {}}
    with pytest.raises(ValueError, match="it is public"):
        repository.push(tmp_path)
    assert hub.repos["ada/small"]["files"] == {} and not hub.large_files


def test_an_earlier_export_is_replaced_and_other_files_stay(hub, saved, tmp_path):
    earlier = ("qat_export.json", "model-00001-of-00002.safetensors", "notes.txt")
    hub.repos["ada/small"] = {"private": True, "files": dict.fromkeys(earlier, b"earlier")}
    assert export(saved, "--output", tmp_path, "--push-to-hub", "small") == 0
    assert hub.repos["ada/small"]["files"] == contents(tmp_path) | {"notes.txt": b"earlier"}


def test_only_the_card_may_have_been_edited(hub, saved, tmp_path, capsys):
    assert export(saved, "--push-to-hub", "small") == 1
    assert "give --output" in capsys.readouterr().err
    export(saved, "--output", tmp_path)
    (tmp_path / "README.md").write_text("My card")
    assert export(tmp_path, "--push-to-hub", "small") == 0
    assert hub.repos["ada/small"]["files"]["README.md"] == b"My card"
    (tmp_path / "model.safetensors").write_bytes(b"damaged")
    assert export(tmp_path, "--push-to-hub", "other") == 1
    assert "not as the export wrote it" in capsys.readouterr().err and len(hub.repos) == 1


def test_a_gguf_goes_with_its_card_and_without_its_neighbours(hub, model_folder, tmp_path):
    net = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    qat.prepare(net, qat.LayerSpec("q8_0"))
    qat.export(net, tmp_path / "big-m.gguf", "gguf")
    own = contents(tmp_path)
    qat.export(net, tmp_path / "m.gguf", "gguf")
    (tmp_path / "notes.txt").write_text("mine")
    assert export(tmp_path / "big-m.gguf", "--push-to-hub", "small") == 0
    assert hub.repos["ada/small"]["files"] == own | {"README.md": own["big-m.gguf.md"]}


def test_a_run_uploads_its_export_alone_and_only_when_asked(hub, run_settings, tmp_path):
    given = run_settings | {"export": "packed", "stages": "none", "eval_windows": 1}
    hub.takes_large_files = False
    with pytest.raises(ValueError, match=r"run: qat export .*run/packed --push-to-hub ada/small"):
        qat.train(**given, push_to_hub="small", public=True)
    assert (tmp_path / "run/metrics.json").exists()
    hub.takes_large_files = True
    qat.train(output=given["output"], resume=True)
    assert not hub.repos["ada/small"]["files"]
    qat.train(output=given["output"], resume=True, push_to_hub="other")
    assert hub.repos["ada/other"] == {"private": True, "files": contents(tmp_path / "run/packed")}


@pytest.mark.parametrize("export, message", [(None, "needs --export"), ("packed", "it is public")])
def test_a_run_is_refused_before_it_begins(export, message, hub, run_settings, tmp_path):
    hub.repos["ada/open"] = {"private": False, "files": {}}
    with pytest.raises(ValueError, match=message):
        qat.train(**run_settings, export=export, push_to_hub="open")
    assert not (tmp_path / "run").exists()


def test_each_of_several_exports_gets_a_repository(hub, run_settings, tmp_path):
    given = run_settings | {"export": "packed,mlx", "stages": "none", "eval_windows": 1}
    with pytest.raises(ValueError, match=r"--push-to-hub 'small-\{export\}'"):
        qat.train(**given, push_to_hub="small")
    qat.train(**given, push_to_hub="small-{export}")
    assert hub.repos == {
        f"ada/small-{name}": {"private": True, "files": contents(tmp_path / "run" / name)}
        for name in ("packed", "mlx")
    }
