"""ONNX graphs, in ONNX Runtime itself. Tracing is slow, so one model tries many formats."""

from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import qat
import tiny
from qat.exporters import exporting
from qat.verification.served import OnnxModel

ir = pytest.importorskip("onnx_ir")
pytest.importorskip("onnxruntime")

ONE_LAYER = {"num_hidden_layers": 1}
_SMALL = ONE_LAYER | {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
_WHISPER = {"d_model": 64, "vocab_size": 384, "num_mel_bins": 8, "max_source_positions": 10}
_WHISPER |= dict.fromkeys(("encoder_layers", "decoder_layers", "pad_token_id"), 1)
_WHISPER |= dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2)
_WHISPER |= dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 96)
_WAV2VEC2 = {"conv_dim": [32, 32], "conv_stride": [5, 4], "conv_kernel": [10, 4]}
_RESNET = {"embedding_size": 16, "hidden_sizes": [48], "depths": [1], "num_labels": 10}
OTHERS = {
    "resnet": ("AutoModelForImageClassification", _RESNET),
    "vit": ("AutoModel", _SMALL | {"image_size": 32, "patch_size": 8}),
    "wav2vec2": ("AutoModelForCTC", _SMALL | _WAV2VEC2 | {"num_conv_pos_embeddings": 16}),
    "whisper": ("AutoModelForSpeechSeq2Seq", _WHISPER),
}


def family_model(kind):
    if kind in tiny.CONFIGS:
        return tiny.model(kind, **ONE_LAYER)
    auto, settings = OTHERS[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    return getattr(transformers, auto).from_config(config).eval()


def batch_for(kind):
    """Its sizes are not those of the trace, and a text has padding."""
    noise = torch.Generator().manual_seed(0)
    if kind == "resnet":
        return {"pixel_values": torch.randn(3, 3, 40, 56, generator=noise)}
    if kind == "vit":
        return {"pixel_values": torch.randn(1, 3, 32, 32, generator=noise)}
    if kind == "wav2vec2":
        return {"input_values": torch.randn(1, 900, generator=noise)}
    if kind == "whisper":
        features = torch.randn(3, 8, 20, generator=noise)
        return {"input_features": features, "decoder_input_ids": tiny.ids(3, 6)}
    batch = {"input_ids": tiny.ids(3, 11)}
    if kind in ("bert", "t5"):
        batch["attention_mask"] = (torch.arange(11) < torch.tensor([[11], [4], [9]])).long()
    if kind == "t5":
        batch["decoder_input_ids"] = tiny.ids(3, 6)
    return batch


def exported(net, plan, folder, batches=()):
    qat.prepare(net, plan)
    exporting.adapt(net, "onnx", share_scales=True)
    if batches:
        qat.calibrate_inputs(net, batches)
    qat.export(net, folder / "onnx", "onnx")
    return OnnxModel(folder / "onnx", net.config)


@pytest.mark.parametrize("kind", ["bert", "llama", "gpt2", "t5", *OTHERS])
@torch.no_grad()
def test_family_runs_in_onnx(kind, tmp_path):
    net = family_model(kind)
    plan = qat.LayerSpec("int4g32")
    if kind == "llama":  # Its head is tied.
        plan = qat.Plan([("embed_tokens", plan), ("*", plan)])
    served = exported(net, plan, tmp_path)
    batch = batch_for(kind)
    expected = net(**batch)
    for name, output in served(**batch).items():
        tiny.close(output, expected[name], 1e-4)

    if net.can_generate():  # Token by token, through the cache.
        first = {name: tensor[:1] for name, tensor in batch.items()}
        ids = first.pop("decoder_input_ids", None)
        if ids is None:
            ids = first.pop("input_ids")
        feed = served.start(**first)
        logits = torch.cat([feed(piece.tolist()) for piece in ids[0].tensor_split([1, 4, 5])])
        tiny.close(logits, expected.logits[0], 1e-4)
    for file in (tmp_path / "onnx").iterdir():
        assert str(Path(transformers.__file__).parent).encode() not in file.read_bytes()
    if kind == "llama":
        names = ir.load(tmp_path / "onnx/model.onnx").graph.initializers
        assert sum(name.endswith("codes") for name in names) == 8


class Layers(transformers.PreTrainedModel):
    """Returns side by side what each of its layers makes of an image, or of its last axis."""

    main_input_name = "pixel_values"

    def __init__(self, layers):
        super().__init__(transformers.PreTrainedConfig(num_channels=WIDTH, image_size=(5, WIDTH)))
        self.layers = nn.ModuleDict(layers)

    def forward(self, pixel_values):
        outputs = [layer(pixel_values).flatten(1) for layer in self.layers.values()]
        return transformers.utils.ModelOutput({"logits": torch.cat(outputs, 1)})


WIDTH = 80  # It ends in a short block.
LINEAR = ["int4g32", "uint4g16", "uint4g32:fp16", "q4_0", "int8g64", "uint8g32", "q8_0"]
LINEAR += ["int4", "int8", "uint8", "int8:tensor"]
CONVOLUTIONS = ["int4g32", "uint4g16", "int4", "int8", "uint8", "int8:tensor"]
WITH_INPUTS = ["int8/int8", "int8sym/int8:tensor", "int8:tensor/int8", "int8/int8/int8"]


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    torch.manual_seed(0)
    modules = {}
    for desc in (*LINEAR, *WITH_INPUTS, "int4g32/int8"):
        modules[f"linear {desc}"] = nn.Linear(WIDTH, 16, bias=desc in WITH_INPUTS)
    for desc in (*CONVOLUTIONS, *WITH_INPUTS):
        mode = "reflect" if desc == "int4" else "zeros"
        options = {"padding": 1, "groups": 2, "padding_mode": mode, "bias": desc in WITH_INPUTS}
        modules[f"conv {desc}"] = nn.Conv2d(WIDTH, 8, 3, **options)
    rules = []
    for name in modules:
        formats = zip(("weight", "input", "output"), name.split()[1].split("/"), strict=False)
        rules.append((f"layers.{len(rules)}", qat.LayerSpec(**dict(formats))))
    net = Layers({str(index): module for index, module in enumerate(modules.values())}).eval()
    folder = tmp_path_factory.mktemp("layers")
    calibration = [{"pixel_values": torch.randn(2, WIDTH, 5, WIDTH) + 0.5}]
    served = exported(net, qat.Plan(rules), folder, calibration)

    @torch.no_grad()
    def compare(name, images):
        outputs = [layer(images).flatten(1) for layer in net.layers.values()]
        actual = served(pixel_values=images).logits.split([o.shape[1] for o in outputs], 1)
        index = list(modules).index(name)
        return actual[index], outputs[index]

    return compare, net, folder / "onnx"


@pytest.mark.parametrize(
    "name", [f"linear {desc}" for desc in LINEAR] + [f"conv {desc}" for desc in CONVOLUTIONS]
)
def test_the_runtime_multiplies_by_exactly_the_trained_weights(name, layers):
    # No output sums more than one 1, so each is a weight itself, and all weights come out.
    images = torch.zeros(4, WIDTH, 5, WIDTH)
    channels = torch.arange(WIDTH)
    if name.startswith("linear"):
        images[0, channels, 0, channels] = 1
    else:
        images[channels % 4, channels, 2, 2 + 4 * (channels // 4) % 76] = 1
        images[:, 76:] = 0
    tiny.same(*layers[0](name, images))


@pytest.mark.parametrize(
    "name",
    [f"{kind} {desc}" for kind in ("linear", "conv") for desc in WITH_INPUTS]
    + ["linear int4g32/int8"],
)
def test_the_runtime_rounds_activations_as_training_does(name, layers):
    images = 1.5 * torch.randn(1, WIDTH, 5, WIDTH, generator=torch.Generator().manual_seed(1))
    actual, expected = layers[0](name, images)
    # Unrounded activations would move nearly every output. A tie or a rounded bias moves a few.
    moved = (actual - expected).abs() > 1e-4
    assert moved.float().mean() < 0.02
    tiny.close(actual, expected, 0.02)


def test_a_changed_code_does_not_read_back(layers, tmp_path):
    _, net, folder = layers
    graph = ir.load(folder / "model.onnx")
    value = graph.graph.initializers["layers.0.stored.codes"]
    value.const_value = ir.tensor(value.const_value.numpy() ^ 1)
    ir.save(graph, tmp_path / "model.onnx", external_data="model.onnx.data")
    with pytest.raises(ValueError, match=r"layers\.0 did not read back"):
        exporting.exporter_for("onnx").verify(net, tmp_path)


@pytest.mark.parametrize(
    "kind, spec, message",
    [
        ("llama", ("nvfp4",), "the nearest that would work is weight=int4g32"),
        ("llama", ("uint8", "uint8:tensor"), "would work is weight=int8, input=uint8:tensor"),
        ("mixtral", ("int4g32",), "a QExperts, which has no operator there"),
        ("llama", ("int8", "uint8:tensor"), "dynamic input scale"),
    ],
)
def test_refusals(kind, spec, message, tmp_path):
    net = tiny.model(kind)
    qat.prepare(net, qat.LayerSpec(*spec))
    with pytest.raises(ValueError, match=message):
        qat.export(net, tmp_path / "onnx", "onnx")


def test_a_model_without_a_graph_is_refused_before_training():
    config = transformers.AutoConfig.for_model("mamba", **_SMALL, vocab_size=tiny.VOCABULARY)
    with torch.device("meta"):
        net = transformers.AutoModelForCausalLM.from_config(config)
    qat.prepare(net, qat.Plan([("out_proj", qat.LayerSpec("int4g32"))]))
    with pytest.raises(ValueError, match="MambaForCausalLM has no ONNX graph"):
        exporting.check(net, "onnx", None)
