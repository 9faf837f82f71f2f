"""Keys and values whose latest positions stay in float."""

import pytest
import torch
from transformers import DynamicCache

import qat
import tiny
from qat import LayerSpec
from tiny import close, same

SPEC = LayerSpec(kv="int4", kv_window=3)


class WindowedCache(DynamicCache):
    def update(self, *args, **kwargs):
        stored = super().update(*args, **kwargs)
        return [qat.quant_slide_window(each, "int4", win_size=3) for each in stored]


@pytest.mark.parametrize(
    "kind, options",
    [
        ("llama", {}),
        ("mistral", {}),
        ("gpt2", {}),
        # Its softmax is in fp32, whose last bits would flip codes in a second layer.
        ("llama", {"attn_implementation": "eager", "num_hidden_layers": 1}),
    ],
)
def test_a_whole_pass_and_generation_equal_decoding_with_quant_slide_window(kind, options):
    net, ids = tiny.model(kind, **options).double(), tiny.ids(2, 10)
    cache = WindowedCache(config=net.config)
    expected = torch.cat([net(each, past_key_values=cache).logits for each in ids.split(1, 1)], 1)
    assert (expected - tiny.logits(net, ids)).abs().max() > 1e-2

    qat.prepare(net, SPEC)
    whole = tiny.logits(net, ids, use_cache=False)
    close(whole, expected)
    cache = DynamicCache(config=net.config)
    parts = [net(part, past_key_values=cache).logits for part in ids.split([4, 1, 4, 1], 1)]
    close(torch.cat(parts, 1), expected)
    assert any("k_proj" in name or "c_attn" in name for name in tiny.gradients(net, whole))


def test_the_window_is_saved_and_only_our_export_takes_it(tmp_path):
    net = tiny.model()
    qat.prepare(net, LayerSpec("int8", kv="fp8:tensor", kv_window=3))
    qat.calibrate_inputs(net, tiny.batches(1))
    qat.save(net, tmp_path / "saved")
    qat.export(net, tmp_path / "packed")
    for name in ("saved", "packed"):
        same(tiny.logits(qat.load(tmp_path / name)), tiny.logits(net))
    with pytest.raises(ValueError, match="leave out `kv_window`"):
        qat.export(net, tmp_path / "vllm", "vllm")


def test_a_run_trains_with_a_window(run_settings):
    qat.train(**run_settings | {"kv": "int4", "kv_window": 3, "steps": 1})
    assert qat.load(run_settings["output"]).model.layers[0].self_attn.kv_quantizer.window == 3


def test_what_cannot_keep_a_window_is_refused():
    with pytest.raises(ValueError, match="needs a format"):
        LayerSpec("int8", kv_window=3)
    with pytest.raises(ValueError, match="attention interface"):
        qat.prepare(tiny.model("bloom"), SPEC)
    net = tiny.model()
    qat.prepare(net, SPEC)
    with pytest.raises(ValueError, match="dynamic cache"):
        net.generate(tiny.ids(), max_new_tokens=2, cache_implementation="static")
