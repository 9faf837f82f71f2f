"""A base model that is tuned on chats learns their tokens, and stops at the end of its turn."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.profiler import profile

import launching
import qat
import tiny
import workers
from qat.tasks.causal_lm import CausalLM
from qat.training.token_rows import add_token_rows, apply_token_rows, merge_token_rows
from qat.training.untrained import UntrainedRows, find_untrained_rows
from tiny import close, same

END = tiny.VOCABULARY - 4
TEMPLATE = tiny.CHAT_TEMPLATE.replace("{{ eos_token }}", "<end>")


def tables(model):
    return [model.get_input_embeddings().weight, model.get_output_embeddings().weight]


def changed_rows(table, before):
    return (table != before).any(1).nonzero()[:, 0].tolist()


@pytest.fixture
def base(run_settings, tmp_path):
    """Returns a function that writes a base model, and gives the settings that tune it on chats.

    Turns end in a token that the model does not stop at, and whose rows are zeros.
    """
    chat = [{"role": "user", "content": "boats"}, {"role": "assistant", "content": "at dawn"}]
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': chat})}\n" * 32)

    def write(tied=False, dtype=torch.float32):
        tokenizer, model = tiny.tokenizer(), tiny.model(tie_word_embeddings=tied)
        tokenizer.add_tokens([f"<unused{n}>" for n in range(END - len(tokenizer))])
        tokenizer.add_tokens(["<end>"], special_tokens=True)
        tokenizer.chat_template = TEMPLATE
        for table in tables(model):
            table.data[END:] = 0
        model.to(dtype).save_pretrained(tmp_path / "base")
        tokenizer.save_pretrained(tmp_path / "base")
        given = {"model": str(tmp_path / "base"), "data": str(tmp_path / "chats.jsonl")}
        given |= {"seq_len": 64, "batch_size": 2, "eval_windows": 1, "calibration_tokens": 128}
        return run_settings | given | {"weights": "int8"}

    return write


@pytest.mark.parametrize("kind", ["zeros", "alike", "mean", "noise"])
def test_untrained_rows_are_found(kind):
    model = tiny.model(tie_word_embeddings=False)
    head = model.lm_head.weight.data
    noise = torch.randn(8, head.shape[1])
    head[-8:] = {
        "zeros": torch.zeros(()),
        "alike": head[-1] + 1e-3 * noise,
        "mean": head[:-8].mean(0),
        "noise": 0.02 * noise,  # transformers' initial value; trained rows have 0.08
    }[kind]
    last = tiny.VOCABULARY - 1
    found = find_untrained_rows(model, [*range(last - 7), last], added=[0, 1, last])
    assert found == UntrainedRows(embedding=(), head=(last,))


@pytest.mark.parametrize(
    "kind, changes, chunked",
    [
        ("llama", {}, True),
        ("llama", {"tie_word_embeddings": False}, True),
        ("llama", {}, False),
        ("gemma2", {}, True),
    ],
)
def test_rows_get_the_gradient_of_the_whole_table(kind, changes, chunked):
    model, ids = tiny.model(kind, **changes), tiny.ids()
    tokens = tuple(sorted(ids[0, 3:6].tolist()))
    plain = copy.deepcopy(model)
    add_token_rows(model.requires_grad_(False), UntrainedRows(tokens, tokens))
    task = apply_token_rows(model, CausalLM(), chunked)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    for layer, table in zip(ends, tables(plain), strict=True):
        layer.token_rows.data = table.data[tokens,] = torch.randn(3, 64) * 0.1

    loss = task.loss(model, {"input_ids": ids}, None, chunked) / ids[:, 1:].numel()
    expected = plain(ids, labels=ids).loss
    (loss + expected).backward()
    close(loss, expected)
    for layer, table in zip(ends, tables(plain), strict=True):
        close(layer.token_rows.grad, table.grad[tokens,])
    merge_token_rows(model, torch.float32)
    same(model.state_dict(), plain.state_dict())
    same(tiny.logits(model), tiny.logits(plain))


def test_training_rows_makes_no_gradient_for_the_table_and_no_full_logits():
    model = tiny.model(vocab_size=2**15).requires_grad_(False)
    add_token_rows(model, UntrainedRows((5,), (5,)))
    task = apply_token_rows(model, CausalLM(), chunked=True)
    batch = {"input_ids": tiny.ids(1, 4)}
    assert task.predict(model, batch).hidden.shape == (4, 64 + 8)
    loss = task.loss(model, batch)
    with profile(profile_memory=True) as profiled:
        loss.backward()
    largest = max(event.cpu_memory_usage for event in profiled.events())
    assert 0 < largest < model.lm_head.weight.nbytes / 8


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("weights", ["int4g32", "nvfp4"])
def test_rows_of_a_quantized_table_train_as_they_are_shipped(weights, tied):
    model = tiny.model(tie_word_embeddings=tied)
    for table in tables(model):
        table.data[5] = 0
    spec = qat.LayerSpec(weights)
    qat.prepare(model, qat.Plan([("embed_tokens", spec), ("lm_head", spec)]))
    qat.initialise(model, tiny.batches(1))
    add_token_rows(model, UntrainedRows((5,), (5,)))
    apply_token_rows(model, CausalLM(), chunked=True)
    for layer in (model.model.embed_tokens, model.lm_head):
        layer.token_rows.data.normal_(0, 0.08)
    ids = torch.tensor([[7, 5, 9]])
    trained = tiny.logits(model, ids)
    merge_token_rows(model, torch.float32)
    close(tiny.logits(model, ids), trained)


@pytest.mark.parametrize(
    "tied, how",
    [
        (False, {"finetune": True, "stages": "rtn", "trainable": "lora"}),
        (True, {"finetune": True, "stages": "rtn"}),
        (False, {"loss": "labels", "stages": "train"}),
    ],
    ids=str,
)
def test_a_tuned_base_model_stops(tied, how, base):
    given = base(tied, torch.bfloat16) | how | {"steps": 40, "lr": 3e-3, "export": "packed"}
    with pytest.raises(qat.Stopped):
        qat.train(**given, stop_after=3)
    output = Path(qat.train(output=given["output"], resume=True)["output"])

    tokenizer = transformers.AutoTokenizer.from_pretrained(given["model"])
    question = [{"role": "user", "content": "boats"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    models = [qat.load(output / "model"), qat.load(output / "packed")]
    if "finetune" in how:
        models.append(transformers.AutoModelForCausalLM.from_pretrained(output / "tuned"))
    source = transformers.AutoModelForCausalLM.from_pretrained(given["model"])
    for model in models:
        written = model.generate(**prompt, max_new_tokens=12)[0, prompt.input_ids.shape[1] :]
        assert tokenizer.decode(written) == "at dawn<end>"
        assert model.generation_config.eos_token_id == [0, END]
        for table, before in zip(tables(model), tables(source), strict=True):
            assert changed_rows(table, before) == [END]


def test_a_tuned_model_that_was_stored_without_its_stop_token_gets_it(base):
    given = base() | {"finetune": True, "steps": 2, "stages": "train", "qat_steps": 2}
    with pytest.raises(qat.Stopped), pytest.MonkeyPatch.context() as patch:
        patch.setattr("qat.runs.finishing.add_stop_tokens", lambda *_: False)
        patch.setattr("qat.runs.tuning.add_stop_tokens", lambda *_: False)
        qat.train(**given, stop_after=3)
    qat.train(output=given["output"], resume=True)
    for name in ("tuned", "model"):
        stored = transformers.GenerationConfig.from_pretrained(Path(given["output"], name))
        assert stored.eos_token_id == [0, END]


def test_the_tuned_model_has_a_card_of_its_own(base):
    given = base(dtype=torch.bfloat16) | {"finetune": True, "steps": 2, "stages": "rtn"}
    source, tuned = Path(given["model"]), Path(given["output"], "tuned")
    (source / "README.md").write_text("---\nlicense: mit\n---\nIt scores 99 on everything.\n")
    qat.train(**given)
    card = (tuned / "README.md").read_text()
    assert "fine-tuned" in card and "license: mit" in card
    assert "99 on everything" not in card and str(source.parent) not in card
    configs = [json.loads((folder / "config.json").read_text()) for folder in (tuned, source)]
    assert configs[0] == configs[1]


@pytest.mark.parametrize(
    "mode, tied", [("ddp", False), ("fsdp", True), ("tp", False), ("shard", True), ("shard", False)]
)
def test_every_mode_trains_the_rows_as_one_process_does(mode, tied, base, tmp_path):
    given = base(tied) | {"finetune": True, "steps": 3, "stages": "rtn", "trainable": "lora"}
    qat.train(**given)
    launching.run(2, workers.train, given | {"parallel": mode, "output": str(tmp_path / "two")})
    one, two = (load_file(tmp_path / name / "tuned/model.safetensors") for name in ("run", "two"))
    for name in {"model.embed_tokens.weight", "lm_head.weight"} & one.keys():
        assert one[name][END].any()
        close(two[name], one[name], 1e-3)
