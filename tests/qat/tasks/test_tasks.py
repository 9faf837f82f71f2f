"""Each task, from a folder whose config names it to a reopened export."""

import copy
import json

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file

import census
import qat
import tiny
from qat.data.options import DataOptions
from qat.data.rows import read_examples
from qat.data.sources import Source
from qat.layers.loss import IGNORED
from qat.tasks import TASKS
from qat.tasks.evaluation import distance

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 2, "initializer_range": 0.15}
BERT = SIZES | {"vocab_size": tiny.VOCABULARY, "pad_token_id": 0}
VIT = SIZES | {"image_size": 16, "patch_size": 4}
WAV = SIZES | {"conv_dim": [16, 16], "conv_stride": [40, 8], "conv_kernel": [40, 8]}
WAV |= {
    "classifier_proj_size": 32,
    "num_labels": 8,
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
WHISPER = {"vocab_size": tiny.VOCABULARY, "d_model": 32, "max_source_positions": 50}
WHISPER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 0, "decoder_start_token_id": 1}
WHISPER |= {"begin_suppress_tokens": None, "init_std": 0.1}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
RESNET = {"embedding_size": 32, "hidden_sizes": [32, 64], "depths": [1, 1], "layer_type": "basic"}
RESNET |= {"num_labels": 16}  # The error of two logits is mostly chance.
BART = {
    k: v for k, v in WHISPER.items() if k not in ("max_source_positions", "begin_suppress_tokens")
}
# The class, its config, the task and the data.
CASES = {
    "masked": ("BertForMaskedLM", BERT, "masked-lm", "lines.txt"),
    "classes": ("BertForSequenceClassification", BERT, "text-classification", "labelled.jsonl"),
    "ranker": (
        "BertForSequenceClassification",
        BERT | {"num_labels": 1},
        "text-classification",
        "pairs.jsonl",
    ),
    "tags": ("BertForTokenClassification", BERT, "token-classification", "lines.txt"),
    "vectors": ("BertModel", BERT, "embeddings", "lines.txt"),
    "t5": (
        "T5ForConditionalGeneration",
        tiny.CONFIGS["t5"] | {"eos_token_id": 0},
        "seq2seq",
        "lines.txt",
    ),
    "bart": ("BartForConditionalGeneration", BART, "seq2seq", "pairs.jsonl"),
    "whisper": ("WhisperForConditionalGeneration", WHISPER, "speech-seq2seq", "sounds"),
    "transcribed": ("WhisperForConditionalGeneration", WHISPER, "speech-seq2seq", "sounds.jsonl"),
    "ctc": ("Wav2Vec2ForCTC", WAV, "ctc", "sounds"),
    "sounds": ("Wav2Vec2ForSequenceClassification", WAV, "audio-classification", "sounds"),
    "vit": ("ViTForImageClassification", VIT, "image-classification", "photos"),
    "resnet": ("ResNetForImageClassification", RESNET, "image-classification", "photos"),
    "dino": (
        "Dinov2Model",
        {k: v for k, v in VIT.items() if k[:5] != "inter"},
        "image-embeddings",
        "photos",
    ),
}
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("examples"), np.random.default_rng(0)
    texts, others = tiny.sentences(80), tiny.sentences(80, 1)
    (folder / "lines.txt").write_text("\n\n".join(texts), "utf-8")
    lines(folder / "labelled.jsonl", [{"text": t, "label": n % 2} for n, t in enumerate(texts)])
    pairs = [{"prompt": a, "completion": b} for a, b in zip(texts, others, strict=True)]
    lines(folder / "pairs.jsonl", pairs)
    for index in range(60):
        for kind in ("photos", "sounds"):
            (folder / kind / str(index % 2)).mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(256, size=(3, 3, 3), dtype=np.uint8))
        coarse.resize((20, 24)).save(folder / f"photos/{index % 2}/{index}.PNG")
        tone = np.sin(np.arange(3000 + 20 * index) * random.uniform(0.1, 2))
        soundfile.write(folder / f"sounds/{index % 2}/{index}.wav", np.c_[tone, tone] / 2, 8000)
    said = [{"audio": f"sounds/{n % 2}/{n}.wav", "text": texts[n]} for n in range(60)]
    lines(folder / "sounds.jsonl", said)
    lines(
        folder / "seen.jsonl", [pairs[n] | {"image": f"photos/{n % 2}/{n}.PNG"} for n in range(60)]
    )
    return folder


def saved(case, folder):
    name, config, *_ = CASES[case]
    torch.manual_seed(0)
    net, tokenizer = getattr(hf, name)(getattr(hf, name).config_class(**config)), tiny.tokenizer()
    net.save_pretrained(folder)
    if net.main_input_name == "pixel_values":
        processor = hf.ViTImageProcessorPil(size={"height": 16, "width": 16})
    elif net.main_input_name == "input_features":
        processor = hf.WhisperProcessor(hf.WhisperFeatureExtractor(chunk_length=1), tokenizer)
    elif net.main_input_name == "input_values":
        processor = hf.Wav2Vec2FeatureExtractor()
    else:
        (processor := tokenizer).add_special_tokens({"mask_token": "<mask>"})
    processor.save_pretrained(folder)
    return net.eval()


@pytest.fixture
def settings(tmp_path):
    given = {"model": str(tmp_path / "model"), "output": str(tmp_path / "run"), "seq_len": 32}
    return given | {"weights": "int3g32", "steps": 2, "eval_windows": 2, "mixed_precision": "no"}


def test_a_resnet_calibrates_in_bf16_and_runs_in_onnx(data, settings, tmp_path):
    pytest.importorskip("onnxruntime")
    saved("resnet", tmp_path / "model")
    given = {"weights": "int8", "inputs": "int8", "mixed_precision": "bf16", "steps": 0}
    metrics = qat.train(**settings | given, data=str(data / "photos"), export="onnx")
    assert 8 < metrics["about"]["bits"] < 8.2
    assert metrics["stages"]["reshape"]["kept"]
    assert qat.main(["verify", str(tmp_path / "run")]) == 0


@pytest.mark.parametrize("case", CASES)
def test_a_run_of_each_task(case, data, settings, tmp_path, capsys):
    original, (_, _, task, source) = saved(case, tmp_path / "model"), CASES[case]
    metrics = qat.train(**settings, data=str(data / source), export="packed")
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["task"] == task
    before, after = (distance(metrics[stage])[1] for stage in ("rounded", "trained"))
    assert metrics["stages"]["initialise"]["kept"] and after < 0.8 * before
    assert len(metrics["losses"]) == 2 and distance(metrics["float"])[1] == 0
    assert "Sensitivity" in (tmp_path / "run/report.html").read_text().title() or case == "resnet"
    assert metrics["about"]["repeats"]["samples"] > 0

    assert qat.main(["eval", str(tmp_path / "run/packed"), "--as-json"]) == 0
    assert distance(json.loads(capsys.readouterr().out)["quantized"])[1] == pytest.approx(after)
    kind, reopened = TASKS[task](), qat.load(tmp_path / "run/packed")
    processor = getattr(hf, kind.auto_processor).from_pretrained(tmp_path / "run/packed")
    options = DataOptions(str(data / source), seq_len=32, eval_windows=2)
    batches = kind.split(options, original, processor).evaluation
    assert distance(vars(qat.evaluate(reopened, batches, original)))[1] == pytest.approx(
        after, 1e-3
    )


def test_the_figures_are_those_of_plain_torch(tmp_path):
    ids, mask = tiny.ids(4), (torch.arange(16) < torch.tensor([[16], [9], [5], [12]])).long()
    batch, found, outputs = {"input_ids": ids, "attention_mask": mask}, {}, {}
    for case in ("classes", "ranker", "tags", "vectors"):
        original, net = saved(case, tmp_path / case), saved(case, tmp_path / case)
        qat.prepare(net, qat.LayerSpec("int3g32"))
        labels = {"labels": torch.tensor([0, 1, 1, 0])} if case == "classes" else {}
        found[case] = qat.evaluate(net, [batch | labels], original)
        outputs[case] = [model(**batch)[0].detach() for model in (original, net)]

    def kl(kind, logits):
        return pytest.approx(
            float(torch.distributions.kl_divergence(*(kind(logits=x) for x in logits)).mean()), 1e-2
        )

    categorical, yes_or_no = torch.distributions.Categorical, torch.distributions.Bernoulli
    assert found["classes"].kl == kl(categorical, outputs["classes"])
    assert (
        found["classes"].accuracy
        == (outputs["classes"][1].argmax(1) == torch.tensor([0, 1, 1, 0])).sum() / 4
    )
    assert (
        found["ranker"].kl == kl(yes_or_no, outputs["ranker"]) and found["ranker"].accuracy is None
    )
    assert found["tags"].kl == kl(categorical, [x[mask == 1] for x in outputs["tags"]])
    means = ((x * mask[..., None]).sum(1) for x in outputs["vectors"])
    expected = float(1 - torch.cosine_similarity(*means).mean())
    assert found["vectors"].cosine_distance == pytest.approx(expected, 1e-3)


def test_embeddings_are_pooled_as_the_model_records(tmp_path):
    saved("vectors", tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    pooling = {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(pooling))
    net = hf.AutoModel.from_pretrained(tmp_path)
    found = TASKS["embeddings"]().predict(net, {"input_ids": tiny.ids()}).hidden
    tiny.close(found, torch.nn.functional.normalize(net(tiny.ids())[0][:, 0]))


def test_a_run_rescales_a_residual_stream_unless_blocks_are_reconstructed(data, settings, tmp_path):
    original = saved("resnet", tmp_path / "model")
    settings |= {"data": str(data / "photos"), "weights": "int8", "inputs": "int8:tensor"}
    first_norm = "resnet.embedder.embedder.normalization.weight"
    for stages, is_rescaled in (("reshape,gptq", True), ("reshape,gptq,reconstruct", False)):
        output = tmp_path / str(is_rescaled)
        qat.train(**settings | {"output": str(output)}, stages=stages, reconstruct_steps=1)
        gains = qat.load(output).get_parameter(first_norm)
        assert torch.equal(gains, original.get_parameter(first_norm)) != is_rescaled


def test_labels_train_and_a_stopped_run_resumes(data, settings, tmp_path):
    saved("resnet", tmp_path / "model")
    settings |= {"data": str(data / "photos"), "loss": "labels", "steps": 4, "batch_size": 8}
    whole = qat.train(**settings | {"output": str(tmp_path / "whole")})
    with pytest.raises(qat.Stopped):
        qat.train(**settings, stop_after=2)
    assert qat.train(output=settings["output"], resume=True)["losses"] == whole["losses"]


def test_the_accuracy_is_the_share_of_images_that_the_saved_model_gets_right(
    data, settings, tmp_path
):
    saved("resnet", tmp_path / "model")
    # An odd number, so that the share of wrong answers cannot pass for that of right ones.
    photos = [data / f"photos/{index % 2}/{index}.PNG" for index in range(11)]
    labels = torch.arange(11) % 2
    rows = [{"image": str(photo), "label": int(photo.parent.name)} for photo in photos]
    settings |= {"data": str(data / "photos"), "loss": "labels", "batch_size": 8}
    settings |= {"eval_data": str(lines(tmp_path / "held.jsonl", rows)), "eval_windows": 11}
    accuracy = qat.train(**settings)["trained"]["accuracy"]

    processor = hf.ViTImageProcessorPil.from_pretrained(tmp_path / "model")
    inputs = processor([Image.open(photo) for photo in photos], return_tensors="pt")
    right = qat.load(tmp_path / "run")(**inputs).logits.argmax(-1) == labels
    assert accuracy == pytest.approx(float(right.float().mean()))


def test_distillation_leaves_batch_norm_frozen(data, settings, tmp_path):
    original = saved("resnet", tmp_path / "model")
    qat.train(**settings, data=str(data / "photos"))
    found = dict(qat.load(tmp_path / "run").named_buffers())
    assert all(torch.equal(found[name], buffer) for name, buffer in original.named_buffers())


@pytest.mark.parametrize(
    "case, given, message",
    [
        ("masked", {}, "masked-lm needs --data"),
        ("vectors", {"data": "lines.txt", "loss": "labels"}, "no labels"),
        ("vit", {"data": "lines.txt"}, "line .*column called 'image'"),
        ("ctc", {"data": "missing.jsonl"}, "line 1: there is no file .*gone.wav"),
        ("vit", {"data": "broken.jsonl"}, "line .*lines.txt cannot be read as an image"),
    ],
)
def test_bad_data_is_refused_before_the_folder_is_made(
    case, given, message, data, settings, tmp_path
):
    saved(case, tmp_path / "model")
    lines(data / "missing.jsonl", [{"audio": "gone.wav"}])
    lines(data / "broken.jsonl", [{"image": "lines.txt"}] * 9)
    given |= {"data": str(data / given["data"])} if given else {}
    with pytest.raises(ValueError, match=message):
        qat.train(**settings | given)
    assert not (tmp_path / "run").exists()


@pytest.fixture
def llava(tmp_path):
    (tokenizer := tiny.tokenizer()).add_special_tokens({"additional_special_tokens": ["<image>"]})
    vision = hf.CLIPVisionConfig(**VIT | {"intermediate_size": 43})
    ids = {"image_token_index": tokenizer.convert_tokens_to_ids("<image>")}
    torch.manual_seed(0)
    config = hf.LlavaConfig(vision_config=vision, text_config=tiny.model().config, **ids)
    hf.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    processor = hf.LlavaProcessor(
        images, tokenizer, 4, "default", TEMPLATE, num_additional_image_tokens=1
    )
    processor.save_pretrained(tmp_path / "model")
    return hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "model"), processor


@pytest.mark.parametrize("source", ["seen.jsonl", "photos", "lines.txt"])
def test_a_multimodal_model_keeps_its_tower(source, llava, data, settings, tmp_path):
    metrics = qat.train(**settings, data=str(data / source), export="compressed-tensors")
    assert metrics["trained"]["kl"] < 0.8 * metrics["rounded"]["kl"]
    exported = tmp_path / "run/compressed-tensors"
    net, (original, _) = hf.AutoModelForImageTextToText.from_pretrained(exported), llava
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Who?"}]}]
    processor = hf.AutoProcessor.from_pretrained(exported)
    inputs = processor(
        Image.new("RGB", (9, 9)), processor.apply_chat_template(chat), return_tensors="pt"
    )
    tiny.close(net(**inputs).logits.float(), qat.load(tmp_path / "run")(**inputs).logits, 0.05)
    for part in ("vision_tower", "multi_modal_projector"):
        tiny.same(
            *(getattr(m.model, part).state_dict() for m in (qat.load(tmp_path / "run"), original))
        )


def test_images_reach_calibration_and_the_answer_is_learned(llava, data):
    net, processor = llava
    options = DataOptions(str(data / "seen.jsonl"))
    splits = TASKS["image-text-to-text"]().split(options, net, processor.tokenizer)
    assert all("pixel_values" in batch for batch in splits.calibration)
    answers = {f"{answer}<eos>" for answer in tiny.sentences(80, 1)}
    for labels in splits.examples.batch([0, 1, 2])["labels"]:
        assert processor.decode(labels[labels != IGNORED]) in answers


def test_a_table_beside_the_files_describes_them(tmp_path):
    (tmp_path / "images").mkdir()
    for name in "abc":
        Image.new("L", (4, 4)).save(tmp_path / f"images/{name}.png")
    (tmp_path / "classes.json").write_text('["cat", "dog"]')
    assert len(read_examples(Source(str(tmp_path)), "image", (), 9)) == 3
    (tmp_path / "train.csv").write_text("Image;Label\nimages/b.png;dog\n")
    (found,) = read_examples(Source(str(tmp_path)), "image", (), 9)
    assert (found.media, found.cells) == ((tmp_path / "images/b.png",), {"label": "dog"})


def test_a_plan_reaches_a_tower_only_by_naming_it(llava):
    net, spec = llava[0], qat.LayerSpec("int8")
    for plan in (spec, qat.Plan([("*", spec)]), qat.Plan([("q_proj", spec)])):
        assert all(
            "vision" not in n and "projector" not in n for n in qat.prepare(net, plan).changed
        )
    changed = qat.prepare(net, qat.Plan([("vision_tower.*.fc1", spec)])).changed
    assert sum("vision" in name for name in changed) == 2


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "mistral3", "qwen3_5", "gemma3"])
def test_multimodal_families_run_on_text_and_ship_their_towers(
    kind, run_settings, tokenizer, tmp_path
):
    config = census.small_config(hf.CONFIG_MAPPING[kind])
    if kind == "qwen2_5_vl":
        config.text_config.rope_parameters["mrope_section"] = [2, 3, 3]
    for name in {"depth", "out_hidden_size"} & vars(config.vision_config).keys():
        setattr(config.vision_config, name, 2 if name == "depth" else 64)
    hf.AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(tmp_path / kind)
    tokenizer.save_pretrained(tmp_path / kind)
    given = {"model": str(tmp_path / kind), "weights": "int3g32", "steps": 1, "export": "packed"}
    metrics = qat.train(**run_settings | given)
    assert metrics["trained"]["kl"] < metrics["rounded"]["kl"]
    source, found = (load_file(tmp_path / f / "model.safetensors") for f in (kind, "run/packed"))
    tower = {name: tensor for name, tensor in source.items() if "vis" in name}
    assert tower
    tiny.same({name: found[name] for name in tower}, tower)


def test_compare_takes_other_tasks(data, tmp_path, capsys):
    saved("vectors", tmp_path / "model")
    flags = [f"--model={tmp_path / 'model'}", f"--data={data / 'lines.txt'}", "--formats=int8"]
    assert qat.main(["compare", *flags, f"--output={tmp_path / 'page.html'}"]) == 0
    assert "cosine distance" in capsys.readouterr().out


def test_initialise_favours_a_class_token(tmp_path, monkeypatch):
    images = [
        {"pixel_values": torch.randn(256, 3, 16, 16, generator=torch.Generator().manual_seed(n))}
        for n in (0, 1)
    ]
    first = saved("vit", tmp_path)
    # For a single model, the luck of the rounding is about as large as the effect.
    originals = [first, *(type(first)(first.config).eval() for _ in range(7))]

    def kl(fmt, share):
        monkeypatch.setattr("qat.methods.targets._CLASS_TOKEN_SHARE", share)
        total = 0
        for original in originals:
            qat.prepare(net := copy.deepcopy(original), qat.Plan([("layers", qat.LayerSpec(fmt))]))
            qat.initialise(net, images[:1])
            total += qat.evaluate(net, images[1:], original).kl
        return total

    ratios = [kl(fmt, 4) / kl(fmt, 0) for fmt in ("int3", "int3g32", "int4g32")]
    assert max(ratios) < 1 and sum(ratios) / len(ratios) < 0.8
