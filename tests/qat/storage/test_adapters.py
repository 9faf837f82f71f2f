"""An adapter as the source, against the model that PEFT itself gives."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qat
import tiny
from qat.storage.pretrained import Pretrained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SOME = ["q_proj", "down_proj"]
ENDS = ["embed_tokens", "lm_head"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def lora(**settings):
    return peft.LoraConfig(**{"r": 4, "target_modules": SOME} | settings)


# The family, PEFT's settings, and the size to which the vocabulary is changed first.
ADAPTERS = {
    "saved head of a tied model": ("llama", lora(modules_to_save=["lm_head"]), None),
    "saved ends": ("qwen3", lora(modules_to_save=ENDS), None),
    "saved norms": ("llama", lora(modules_to_save=["input_layernorm", "norm"]), None),
    "tokens, tied": ("llama", lora(trainable_token_indices=[3, 5]), None),
    "tokens, scaled embedding": ("gemma2", lora(trainable_token_indices=[3, 5]), None),
    "new tokens": ("llama", lora(trainable_token_indices=[384, 385]), 386),
    "more rows": ("qwen3", lora(), 400),
    "fewer rows": ("llama", lora(modules_to_save=ENDS), 380),
    "embedding of a tied model": ("gemma2", lora(target_modules=["embed_tokens"]), None),
    "both ends of a tied model": ("llama", lora(target_modules=ENDS), None),
    "dora": ("llama", lora(use_dora=True), None),
    "rslora and patterns": (
        "llama",
        lora(use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern={"down_proj": 3}),
        None,
    ),
    "biases": ("qwen2", lora(bias="all"), None),
    "a bias of its own": ("qwen2", lora(target_modules=["q_proj"], lora_bias=True), None),
    "experts": ("qwen3_moe", lora(target_modules=["q_proj"], target_parameters=STACKS), None),
    "conv1d": ("gpt2", lora(target_modules=["c_attn"], fan_in_fan_out=True), None),
    "pissa": ("llama", lora(init_lora_weights="pissa"), None),
    "olora": ("llama", lora(init_lora_weights="olora"), None),
    "ia3": ("llama", peft.IA3Config(target_modules=SOME, feedforward_modules=["down_proj"]), None),
    "loha": ("llama", peft.LoHaConfig(r=4, target_modules=SOME), None),
    "lokr": ("llama", peft.LoKrConfig(r=4, target_modules=SOME), None),
    "oft": ("llama", peft.OFTConfig(oft_block_size=8, target_modules=SOME), None),
    "vera": ("llama", peft.VeraConfig(r=4, target_modules=["q_proj"]), None),
    "norms": ("llama", peft.LNTuningConfig(target_modules=["input_layernorm"]), None),
}


def train(base, config, folder, rows=None, auto=transformers.AutoModelForCausalLM, **options):
    model = auto.from_pretrained(base, dtype=torch.float32, **options)
    if rows:
        model.resize_token_embeddings(rows)
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    model.save_pretrained(folder)
    return model.eval()


def logits(model):
    return tiny.logits(model, torch.tensor([[3, 5, 7, 100, 379, 9]]))


@pytest.mark.parametrize("name", ADAPTERS)
def test_the_merged_model_is_pefts(name, tmp_path):
    kind, config, rows = ADAPTERS[name]
    base = tiny.model(kind).bfloat16()
    base.save_pretrained(tmp_path / "base")
    expected = train(tmp_path / "base", config, tmp_path / "adapter", rows)
    teacher = Pretrained(str(tmp_path / "base")).open()

    source = Pretrained(str(tmp_path / "adapter"))
    shapes = {key: tensor.shape for key, tensor in source.meta_model().state_dict().items()}
    opened = source.open()
    assert shapes == {key: tensor.shape for key, tensor in opened.state_dict().items()}
    tiny.close(logits(opened.float()), logits(expected), 1e-4)
    tiny.same(teacher.state_dict(), base.state_dict())  # it rests on the same files


def test_an_adapter_from_qlora_is_merged_into_the_float_base(run_settings, tmp_path):
    base, adapter, nf4 = run_settings["model"], tmp_path / "adapter", tmp_path / "nf4"
    expected = train(base, lora(), adapter)
    config = transformers.AutoConfig.from_pretrained(base)
    config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    config.save_pretrained(nf4)
    settings = json.loads((adapter / "adapter_config.json").read_text())
    settings |= {"base_model_name_or_path": str(nf4), "revision": "of-the-other-base"}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))

    with pytest.raises(ValueError, match="as --base-model"):
        Pretrained(str(adapter))
    with pytest.raises(ValueError, match="leave out --base-model"):
        Pretrained(base, base=base)
    tiny.close(logits(Pretrained(str(adapter), base=base).open()), logits(expected), 1e-4)
    given = {"model": str(adapter), "base_model": base, "weights": "int8", "stages": "rtn"}
    qat.train(**run_settings | given)
    tiny.close(logits(qat.load(run_settings["output"])), logits(expected), 0.05)
    assert qat.main(["eval", run_settings["output"]]) == 0


def test_a_run_and_its_export_keep_an_untied_head_and_the_adapters_files(run_settings, tmp_path):
    adapter, base = tmp_path / "adapter", run_settings["model"]
    expected = train(base, lora(modules_to_save=["lm_head"]), adapter, 400)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.chat_template = "{{ messages[0].content }}<tool>"
    tokenizer.save_pretrained(adapter)
    (adapter / "generation_config.json").write_text('{"eos_token_id": [0, 9]}')

    qat.train(**run_settings | {"model": str(adapter)}, weights="int8", stages="rtn")
    out = tmp_path / "out"
    assert qat.main(["export", run_settings["output"], "--output", str(out)]) == 0
    reopened = transformers.AutoModelForCausalLM.from_pretrained(out)
    tiny.close(logits(reopened), logits(expected), 0.05)
    assert not reopened.config.tie_word_embeddings
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (out / name).read_bytes() == (adapter / name).read_bytes()
    assert not [path for path in out.iterdir() if base.encode() in path.read_bytes()]


def test_a_template_alone_goes_with_the_bases_tokenizer(model_folder, tmp_path):
    train(model_folder, lora(), tmp_path)
    (tmp_path / "chat_template.jinja").write_text("Its own.")
    tokenizer = Pretrained(str(tmp_path)).processor("AutoTokenizer")
    assert tokenizer.chat_template == "Its own." and tokenizer.eos_token == "<eos>"
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer\.json is not valid JSON"):
        Pretrained(str(tmp_path)).processor("AutoTokenizer")


def test_merging_leaves_the_random_state_alone(model_folder, tmp_path):
    train(model_folder, lora(), tmp_path, 400)
    state = torch.get_rng_state()
    Pretrained(str(tmp_path)).open()
    tiny.same(torch.get_rng_state(), state)


def test_a_classifiers_new_head(model_folder, tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    expected = train(model_folder, lora(task_type="SEQ_CLS"), tmp_path, auto=auto, num_labels=5)
    source = Pretrained(str(tmp_path))
    assert source.config.architectures == ["LlamaForSequenceClassification"]
    tiny.close(logits(source.opened_by(auto.__name__).open()), logits(expected), 1e-4)


def test_new_tokens_need_no_saved_embedding(model_folder, tmp_path):
    expected = train(model_folder, lora(trainable_token_indices=[384, 385]), tmp_path / "a", 386)
    expected.save_pretrained(tmp_path / "b", save_embedding_layers=False)
    tiny.close(logits(Pretrained(str(tmp_path / "b")).open()), logits(expected), 1e-4)

    expected = train(model_folder, lora(trainable_token_indices=[385]), tmp_path / "a", 386)
    expected.save_pretrained(tmp_path / "b", save_embedding_layers=False)
    with pytest.raises(ValueError, match=r"neither the adapter nor its base .*embed_tokens"):
        Pretrained(str(tmp_path / "b")).open()


@pytest.mark.parametrize(
    "config, message",
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "cannot be merged"),
        (lora(alora_invocation_tokens=[3], task_type="CAUSAL_LM"), "cannot be merged"),
        (lora(lora_bias=True), "cannot be merged"),
        (lora(layer_replication=[[0, 2], [1, 2]]), "repeats layers"),
    ],
)
def test_what_cannot_be_merged_is_refused(config, message, model_folder, tmp_path):
    train(model_folder, config, tmp_path)
    with pytest.raises(ValueError, match=message):
        Pretrained(str(tmp_path)).open()


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda key, t: (key.replace(".layers.", ".text.layers."), t), "adapter"),
        (lambda key, t: (key.replace(".layers.1.", ".layers.7."), t), "layers.7.* matches nothing"),
        (lambda key, t: (None if "1.mlp" in key else key, t), "lacks .*layers.1.mlp"),
        (lambda key, t: (None if "lm_head" in key else key, t), "lacks .*lm_head"),
        (lambda key, t: (key, t / ("0.mlp.down_proj.lora_B" not in key)), "lora_B.* NaN"),
    ],
)
def test_tensors_that_do_not_match_are_refused(damage, message, model_folder, tmp_path):
    train(model_folder, lora(modules_to_save=["lm_head"]), tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    tensors = dict(damage(key, tensor.clone()) for key, tensor in load_file(file).items())
    tensors.pop(None, None)
    save_file(tensors, file)
    with pytest.raises(ValueError, match=message):
        Pretrained(str(tmp_path)).open()


def test_a_relative_base_is_found_from_anywhere(tmp_path, monkeypatch):
    tiny.model().save_pretrained(tmp_path / "project/models/base")
    monkeypatch.chdir(tmp_path / "project")
    expected = train("models/base", lora(), "out/checkpoint-1")
    digest = Pretrained("out/checkpoint-1").digest()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project").rename("moved")
    source = Pretrained("moved/out/checkpoint-1")
    tiny.close(logits(source.open()), logits(expected), 1e-4)
    assert source.digest() == digest

    tiny.model("qwen3").save_pretrained("models/base")
    with pytest.raises(ValueError, match=r"may be .* or "):
        Pretrained("moved/out/checkpoint-1")
    config = tmp_path / "moved/out/checkpoint-1/adapter_config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "/x"})
    )
    with pytest.raises(ValueError, match="adapter's base /x"):
        Pretrained("moved/out/checkpoint-1")
