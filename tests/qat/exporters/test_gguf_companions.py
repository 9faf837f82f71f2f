"""What llama.cpp's server runs beside a language model: a vision tower, and a prediction head."""

import base64
import io
import json
import os
import re
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import gguf
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import for_gguf
import qat
import tiny
from for_gguf import CONFIGS, exported, fields, needs_llama_cpp
from qat import LayerSpec, Plan
from qat.exporters.gguf.exporter import Gguf
from qat.exporters.gguf.projector import ProjectorTensors
from qat.verification.inspection import Findings, inspect

MARKER = "<picture>"
BEFORE, AFTER = "The miller painted ", " by the river"
_TOWER = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 4}
_BLOCKS = {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 256, "num_position_embeddings": 64}
_GEMMA4 = _TOWER | _BLOCKS | {"num_key_value_heads": 2, "head_dim": 32, "pooling_kernel_size": 2}
_GEMMA4 |= {"position_embedding_size": 16, "use_clipped_linears": True, "standardize": True}
_WIDE_WINDOW = {"sliding_window": 128}  # The two runtimes cut a window within an image differently.
# Each sees a picture of 32 x 32 as 4 x 4 tokens. The text is what stands for it in a prompt.
SEEING = {
    "qwen3_5": (
        {"text_config": CONFIGS["qwen3_5_text"], "vision_config": _QWEN},
        f"<|vision_start|>{MARKER * 16}<|vision_end|>",
    ),
    "qwen3_5_moe": (
        {"text_config": CONFIGS["qwen3_5_moe_text"], "vision_config": _QWEN},
        f"<|vision_start|>{MARKER * 16}<|vision_end|>",
    ),
    "gemma4": (
        {
            "text_config": CONFIGS["gemma4_text"]
            | _WIDE_WINDOW
            | {"use_bidirectional_attention": "vision"},
            "vision_config": _GEMMA4,
        },
        f"<|image>{MARKER * 16}<image|>",
    ),
    "gemma3": (
        {
            "text_config": CONFIGS["gemma3_text"] | _WIDE_WINDOW,
            "vision_config": _TOWER | _BLOCKS | {"image_size": 32},
            "mm_tokens_per_image": 16,
        },
        f"<start_of_image>{MARKER * 16}<end_of_image>",
    ),
    "mistral3": (
        {
            "text_config": CONFIGS["ministral3"] | {"model_type": "ministral3"},
            "vision_config": _TOWER | _BLOCKS | {"image_size": 32, "hidden_act": "silu"},
        },
        "[IMG_BREAK]".join([MARKER * 4] * 4) + "[IMG_END]",
    ),
}


def seeing(kind, **tower):
    """A multimodal model, and a tokenizer with the marks of its pictures."""
    settings, picture_text = SEEING[kind]
    tokenizer = tiny.tokenizer()
    marks = sorted(set(re.findall(r"<.*?>|\[.*?\]", picture_text)))
    tokenizer.add_tokens(marks, special_tokens=True)
    settings = json.loads(json.dumps(settings))
    settings["vision_config"] |= tower
    config = transformers.AutoConfig.for_model(kind, **settings)
    config.image_token_id = tokenizer.convert_tokens_to_ids(MARKER)
    torch.manual_seed(0)
    net = for_gguf.randomised(transformers.AutoModelForImageTextToText.from_config(config))
    for name, bound in net.named_buffers():
        if name.endswith(("put_min", "put_max")):
            bound.fill_({"min": -1.0, "max": 1.5}[name[-3:]])
    return net, tokenizer


def picture(seed):
    generator = torch.Generator().manual_seed(seed)
    return Image.fromarray(torch.randint(256, (32, 32, 3), generator=generator).byte().numpy())


def image_processor(kind):
    """It leaves the picture's size alone, since llama.cpp resizes in its own way."""
    colours = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25], "do_resize": False}
    if kind == "gemma3":
        return transformers.Gemma3ImageProcessorPil(**colours)
    if kind == "gemma4":
        sizes = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
        return transformers.Gemma4ImageProcessorPil(**sizes, do_resize=False)
    if kind == "mistral3":
        return transformers.PixtralImageProcessorPil(patch_size=4, **colours)
    return transformers.Qwen2VLImageProcessorPil(patch_size=4, **colours)


@torch.no_grad()
def our_log_probs(net, tokenizer, image):
    kind = net.config.model_type
    ids = tokenizer(BEFORE + SEEING[kind][1] + AFTER, return_tensors="pt").input_ids
    inputs = dict(image_processor(kind)([image], return_tensors="pt"))
    inputs = {key: value for key, value in inputs.items() if not key.startswith("num_")}
    is_image = (ids == net.config.image_token_id).long()
    if kind == "gemma3":
        inputs["token_type_ids"] = is_image
    elif kind != "mistral3":
        inputs["mm_token_type_ids"] = is_image
    return net(input_ids=ids, **inputs).logits[0, -1].log_softmax(-1)


@contextmanager
def server(path, *arguments):
    """Start llama-server on the loopback, and give a function that asks it for a completion."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", port, *arguments]
    command += ["-t", 1, "-c", 512, "-np", 1, "--no-warmup", "--offline", "--fit", "off"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_ARG_")}
    environment["LLAMA_MEDIA_MARKER"] = MARKER
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    log = path.with_name("server.log")

    def complete(**request):
        body = json.dumps(request | {"temperature": 0, "cache_prompt": False}).encode()
        with opener.open(f"http://127.0.0.1:{port}/completion", body, timeout=120) as reply:
            return json.load(reply)

    with log.open("wb") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, env=environment
        )
    try:
        for _ in range(1200):
            assert process.poll() is None, log.read_text(errors="replace")[-1500:]
            if b"server is listening" in log.read_bytes():
                break
            time.sleep(0.05)
        yield complete
    finally:
        process.kill()
        process.wait()


def their_log_probs(path, mmproj, image):
    file = io.BytesIO()
    image.save(file, "png")
    data = [base64.b64encode(file.getvalue()).decode()]
    prompt = {"prompt_string": BEFORE + MARKER + AFTER, "multimodal_data": data}
    with server(path, "--mmproj", mmproj, "--image-min-tokens", 8) as complete:
        # The server answers only with whole characters. The probabilities precede the grammar.
        letters = "root ::= [a-z]+"
        reply = complete(prompt=prompt, n_predict=1, n_probs=tiny.VOCABULARY, grammar=letters)
    tokens = reply["completion_probabilities"][0]["top_logprobs"]
    by_id = {token["id"]: token["logprob"] for token in tokens}
    return torch.tensor([by_id[index] for index in range(tiny.VOCABULARY)])


def written(net, tokenizer, folder):
    """Write both files. The source's folder has the image processor."""
    net.config.save_pretrained(folder / "float")
    image_processor(net.config.model_type).save_pretrained(folder / "float")
    net.config.name_or_path = str(folder / "float")
    Gguf().write(net, folder / "m.gguf", tokenizer)
    ProjectorTensors(net, tokenizer).write_file(folder / "mmproj.gguf")
    return folder / "m.gguf", folder / "mmproj.gguf"


def error_on_a_picture(net, tokenizer, theirs):
    """Relative to what another picture would change, so that a blind model fails."""
    ours = our_log_probs(net, tokenizer, picture(0))
    effect = (our_log_probs(net, tokenizer, picture(1)) - ours).norm()
    return (theirs - ours).norm() / effect


def normalize_after_projecting(embedder):
    """Make the mistake that llama.cpp's build 9222 makes with any file of Gemma 4."""
    norm, projection = embedder.embedding_pre_projection_norm, embedder.embedding_projection
    embedder.forward = lambda inputs_embeds: norm(projection(inputs_embeds))


@needs_llama_cpp
@pytest.mark.parametrize("kind", SEEING)
def test_llama_cpp_sees_as_the_model_does(kind, tmp_path):
    net, tokenizer = seeing(kind)
    theirs = their_log_probs(*written(net, tokenizer, tmp_path), picture(0))
    if kind == "gemma4" and error_on_a_picture(net, tokenizer, theirs) > 0.01:
        normalize_after_projecting(net.model.embed_vision)
        assert error_on_a_picture(net, tokenizer, theirs) < 0.01
        pytest.xfail("this llama.cpp normalizes after the projection; all else agrees")
    assert error_on_a_picture(net, tokenizer, theirs) < 0.01


@needs_llama_cpp
def test_a_quantized_tower_keeps_its_codes(tmp_path):
    net, tokenizer = seeing("mistral3")
    qat.prepare(net, Plan([("vision_tower.transformer", LayerSpec("q4_0"))]))
    path, mmproj = written(net, tokenizer, tmp_path)
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(mmproj).tensors}
    assert kinds["v.blk.0.attn_q.weight"] == "Q4_0"
    assert error_on_a_picture(net, tokenizer, their_log_probs(path, mmproj, picture(0))) < 0.05


def test_an_export_has_its_mmproj_beside_it(tmp_path):
    net, tokenizer = seeing("qwen3_5")
    qat.prepare(net, "q8_0")
    mine = tmp_path / "mmproj-m.gguf"
    mine.write_text("mine")
    for _ in range(2):  # The second replaces the first.
        path = exported(net, tmp_path, tokenizer)
    assert mine.read_text() == "mine"
    (mmproj,) = set(tmp_path.glob("mmproj*")) - {mine}
    assert f"--mmproj ./{mmproj.name}" in (tmp_path / "m.gguf.md").read_text()
    assert inspect(path, "gguf", net, tokenizer, False) == Findings()
    gguf.GGUFReader(mmproj, "r+").tensors[0].data.flat[0] += 1
    assert "did not read back" in inspect(path, "gguf", net, tokenizer, False).weights[0]


def with_prediction_head(kind, tokenizer, folder, drop=None):
    """Open a source whose head drafts just what the model will say, if each tensor is in its place.

    The model's first block adds nothing, and the head repeats its second on the next embedding.
    """
    net = for_gguf.model(kind)
    with torch.no_grad():
        embedding = net.get_input_embeddings().weight
        embedding /= embedding.square().mean(1, keepdim=True).sqrt()
        for index in range(tiny.VOCABULARY):  # The server answers only with whole characters.
            if not tokenizer.decode([index]).isalpha():
                net.lm_head.weight[index] = 0
        for name, parameter in net.model.layers[0].named_parameters():
            if "out_proj" in name or "down_proj" in name:
                parameter.zero_()
    net.save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    head = {
        "mtp.fc.weight": torch.eye(256, 512),
        "mtp.pre_fc_norm_embedding.weight": torch.zeros(256),
        "mtp.pre_fc_norm_hidden.weight": torch.full([256], -1.0),
        "mtp.norm.weight": net.model.norm.weight.detach().clone(),
    }
    for name, tensor in stored.items():
        if ".layers.1." in name:
            head[f"mtp.layers.0.{name.partition('.layers.1.')[2]}"] = tensor.clone()
    head.pop(drop, None)
    save_file(stored | head, folder / "model.safetensors", {"format": "pt"})
    return type(net).from_pretrained(folder)


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_llama_cpp_drafts_with_the_prediction_head(kind, tokenizer, tmp_path, caplog):
    qat.prepare(net := with_prediction_head(kind, tokenizer, tmp_path / "float"), LayerSpec("q8_0"))
    path = exported(net, tmp_path, tokenizer)
    assert "no place" not in caplog.text
    assert "--spec-type draft-mtp" in (tmp_path / "m.gguf.md").read_text()
    with server(path, "--spec-type", "draft-mtp", "--spec-draft-p-min", 0) as complete:
        timings = complete(prompt=for_gguf.TEXT, n_predict=32, ignore_eos=True)["timings"]
    assert timings["draft_n_accepted"] > 0.8 * timings["draft_n"] > 0


def test_a_part_of_a_prediction_head_is_left_out(tokenizer, tmp_path, caplog):
    net = with_prediction_head("qwen3_5_text", tokenizer, tmp_path / "float", drop="mtp.fc.weight")
    qat.prepare(net, LayerSpec("q8_0"))
    assert fields(exported(net, tmp_path, tokenizer))["qwen35.block_count"] == 2
    assert re.search(r"no place for \d+ tensors .* mtp\.", caplog.text)
