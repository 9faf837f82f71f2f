"""Whether a head is plain is observed, so the chunked loss and the teacher's cache need no row."""

import pytest
import torch
import transformers as hf

import census
import qat
import tiny
from qat.tasks import head_probe, heads
from qat.tasks.heads import has_plain_head, logits_of, softcap_of
from qat.training.teacher import TeacherCache
from qat.utils.batches import call

WITHOUT_A_ROW = {
    "phi3": {},
    "smollm3": {},
    "olmo3": {},
    "opt": {},  # it calls a part of its base model
    "gptj": {},  # its head has a bias
    "llama4_text": {},  # its `base_model` is itself
    "gpt_oss": {},
    "deepseek_v3": {},
    "qwen3_next": {},
    "gemma3_text": {"final_logit_softcapping": 1.5},
    "gemma4_text": {"final_logit_softcapping": 2.0},
    "cohere2": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 6.0},
    "falcon_h1": {"lm_head_multiplier": 0.25},
    "minicpm3": {},  # it scales the hidden states
    "modernbert-decoder": {},  # other layers lie between its base model and its head
}
MULTIMODAL = ["gemma3", "gemma4", "qwen3_5", "mistral3", "llama4"]


def multimodal(kind):
    torch.manual_seed(0)
    config = census.small_config(hf.CONFIG_MAPPING[kind])
    return hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()


def check_the_chunked_loss(net):
    ids = tiny.ids(2, 12) % 300
    assert logits_of(net, {"input_ids": ids}).weight is not None
    chunked = qat.lm_loss(net, ids)
    own = net(input_ids=ids, labels=ids, use_cache=False).loss
    tiny.close(chunked, own)
    tiny.close(tiny.gradients(net, chunked), tiny.gradients(net, own), 1e-3)


@pytest.mark.parametrize("kind", WITHOUT_A_ROW)
def test_the_chunked_loss_and_its_gradient_are_the_models_own(kind):
    check_the_chunked_loss(census.build(kind, **WITHOUT_A_ROW[kind]))


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_the_same_holds_for_a_multimodal_model(kind):
    check_the_chunked_loss(multimodal(kind))


class Changed(hf.LlamaForCausalLM):
    def forward(self, input_ids, **inputs):
        output = super().forward(input_ids, **inputs)
        self.change(self, output, inputs)
        return output


def mask_a_token(net, output, inputs):
    output.logits[..., 7] = -1e4


def mask_the_padding(net, output, inputs):
    if "attention_mask" in inputs:
        output.logits *= inputs["attention_mask"][..., None]


def cut_the_vocabulary(net, output, inputs):
    output.logits = output.logits[..., :-4]


def add_a_learned_bias(net, output, inputs):
    output.logits += net.extra_bias


def add_noise_in_training(net, output, inputs):
    if net.training:
        output.logits += torch.randn_like(output.logits)


def add_a_loss_term(net, output, inputs):
    if output.loss is not None:
        output.loss += 1e-2 * output.logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize(
    "change",
    [
        mask_a_token,
        mask_the_padding,
        cut_the_vocabulary,
        add_a_learned_bias,
        add_noise_in_training,
        add_a_loss_term,
    ],
)
def test_a_model_that_does_more_computes_its_own_logits(change):
    net = Changed(tiny.model().config).eval()
    net.extra_bias = torch.nn.Parameter(torch.zeros(tiny.VOCABULARY))
    net.change = change
    state = torch.get_rng_state()
    assert not has_plain_head(net)
    tiny.same(torch.get_rng_state(), state)
    batch = {"input_ids": tiny.ids()}
    tiny.same(logits_of(net, batch).compute(), call(net, batch).logits.flatten(0, 1))


def test_a_factor_would_miss_the_heads_bias():
    net = census.build("granite", logits_scaling=6.0)
    assert has_plain_head(net)
    net.lm_head.bias = torch.nn.Parameter(torch.ones(tiny.VOCABULARY))
    assert not has_plain_head(net)


@pytest.mark.parametrize("weights", ["meta", "nan"])
def test_the_probe_needs_no_weights_changes_nothing_and_runs_once(weights, monkeypatch):
    net = census.build("gemma3_text", final_logit_softcapping=1.5)
    if weights == "meta":
        net.to("meta")
    else:
        for parameter in net.parameters():
            parameter.data.fill_(torch.nan)
    net.model.register_forward_pre_hook(lambda *_: pytest.fail("the real base model ran"))
    before = [(name, module, module.training) for name, module in net.named_modules()]
    assert has_plain_head(net)
    assert before == [(name, module, module.training) for name, module in net.named_modules()]
    monkeypatch.setattr(heads, "observe_transform", None)
    assert softcap_of(net) == 1.5


def test_a_head_that_is_converted_later_is_no_longer_plain():
    net = tiny.model(tie_word_embeddings=False)
    assert has_plain_head(net)
    qat.prepare(net, qat.Plan([("lm_head", qat.LayerSpec("int8"))]))
    assert not has_plain_head(net)


@pytest.mark.parametrize("kind", [*tiny.CAUSAL, "bloom", "mixtral", "qwen3_moe"])
def test_a_family_with_a_row_has_exactly_its_configs_softcap(kind):
    net = tiny.model(kind)
    softcap = getattr(net.config, "final_logit_softcapping", None)
    assert head_probe.observe_transform(net, "lm_head") == (1, softcap)


@pytest.mark.parametrize("kind", ["cohere2", "gemma3_text"])
def test_a_run_caches_the_teacher(kind, run_settings, tokenizer, tmp_path, monkeypatch):
    census.build(kind, **WITHOUT_A_ROW[kind]).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    settings = run_settings | {"model": str(tmp_path / "model"), "stages": "train"}
    reads = []
    hidden = TeacherCache.hidden
    monkeypatch.setattr(TeacherCache, "hidden", lambda *args: reads.append(1) or hidden(*args))
    live = qat.train(**settings | {"output": str(tmp_path / "live")}, cache_teacher=False)
    assert not reads
    cached = qat.train(**settings)
    assert reads
    assert cached["losses"] == pytest.approx(live["losses"], rel=1e-3)
