"""What `test_devices.py` runs on the stand-in and on any real GPU, each in a process of its own."""

import contextlib
import copy
import io
import linecache
import re
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import qat
import stand_in
import tiny
from qat.layers.quantizer import Quantizer
from qat.training import loop
from samples import DESCRIPTORS, awkward
from tiny import close, same


def run(kind, name, settings):
    """The stand-in has no float64, so nothing here may need it."""
    stand_in.has_float64 = False
    device = stand_in.install() if kind == stand_in.NAME else torch.device(kind, 0)
    stand_in.use_kernels(kind == stand_in.NAME and name not in ("formats", "the_reference_too"))
    folder = Path(settings["output"]).parent
    with contextlib.chdir(folder):
        globals()[name](device, settings)


@contextlib.contextmanager
def waits(device):
    """Fills a list with the places that made the host wait. Transformers' own do not count."""
    found, start = [], len(stand_in.reads)
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("default")
    places = [f"{w.filename}:{w.lineno}" for w in caught if "synchronizing" in str(w.message)]
    places += [place for _, place in stand_in.reads[start:]]
    found += [place for place in places if "transformers" not in place]


class Launches(TorchDispatchMode):
    """Counts operations, each of our own operators as one. A view launches nothing."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not op.is_view and op is not torch.ops.aten._unsafe_view.default
        return op(*args, **(kwargs or {}))


def command(*words, **settings):
    flags = [f"--{key}={value}" for key, value in settings.items()]
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        assert qat.main([*words, *flags, "--traceback"]) == 0, out.getvalue()
    return out.getvalue(), log.getvalue()


def the_stand_in_itself(device, settings):
    x = torch.ones(3, device=device)
    for mixed in (
        lambda: x + torch.ones(3),
        lambda: torch.cat((x, torch.ones(3))),
        lambda: x[None] @ torch.ones(3, 1),
    ):
        with pytest.raises(RuntimeError, match="device"):
            mixed()
    with pytest.raises(TypeError):
        x.numpy()
    if device.type == stand_in.NAME:
        with pytest.raises(TypeError, match="float64"):
            x.double()
    for read in (x.cpu, x.tolist, x.nonzero, x[0].item, lambda: bool(x[0]), lambda: x[x > 0]):
        with waits(device) as found:
            read()
        assert found, read


def formats(device, settings):
    x = awkward("normal", (4, 70))
    for desc in (desc for desc in DESCRIPTORS if not desc.endswith(":sr")):
        expected = qat.fake_quantize(x, desc)
        same(qat.fake_quantize(x.to(device), desc).cpu(), expected)
        same(qat.pack(x.to(device), desc).unpack().cpu(), expected)


STEPS = [
    ("llama", "w4a4"),
    ("llama", "nvfp4-training"),
    ("llama", qat.LayerSpec("q4_k", "int8", sparsity=0.5, rotation=16, kv="fp8:tensor")),
    ("gpt2", qat.LayerSpec("ternary", "nvfp4:4over6", "nf4", sparsity="2:4", output="hif8:tensor")),
    ("mixtral", "w4a4"),
    ("qwen3_moe", "mxfp4-training"),
]


def waits_in_a_step(device, kind, spec, trainable=None):
    net, teacher, ids = (
        tiny.model(kind).to(device),
        tiny.model(kind).to(device),
        tiny.ids().to(device),
    )
    teacher.set_experts_implementation("batched_mm") if "moe" in kind or kind == "mixtral" else None
    qat.prepare(net, spec)
    qat.calibrate_inputs(net, [ids])
    if trainable:
        qat.add_adapters(net, trainable, 2)
    qat.fuse(net)
    batch = {"input_ids": ids, "labels": ids.where(ids % 3 > 0, -100)}
    for _ in range(2):  # the first fills caches
        with waits(device) as found:
            qat.lm_loss(net, batch, teacher).backward()
            qat.lm_loss(net, batch).backward()
    return found


def no_step_waits(device, settings):
    for kind, spec in STEPS:
        assert waits_in_a_step(device, kind, spec) == [], (kind, spec)
    assert waits_in_a_step(device, "llama", "w4a4", "lora") == []


def the_reference_too(device, settings):
    """As on a device without Triton."""
    for kind, spec in STEPS[2:5]:
        assert waits_in_a_step(device, kind, spec) == [], (kind, spec)
    net = nn.Sequential(nn.Linear(32, 8)).to(device)
    qat.prepare(net, qat.LayerSpec("mxfp4"))
    qat.initialise(net, [{"input": torch.randn(64, 32)}])
    assert net[0].quantizer.block_ranges.device == device


def planted_faults_are_found(device, settings):
    own = Quantizer.input_operand

    def reading(self, x, *rest):
        x.abs().max().item()
        return own(self, x, *rest)

    Quantizer.input_operand = reading
    assert waits_in_a_step(device, *STEPS[0])
    Quantizer.input_operand = lambda self, x, *rest: own(self, x.cpu(), *rest)
    with pytest.raises(RuntimeError, match="device"):
        waits_in_a_step(device, *STEPS[0])


def layers_match_the_cpu(device, settings):
    for kind, changes in (("llama", {}), ("mixtral", {"intermediate_size": 36}), ("gemma2", {})):
        net, ids = tiny.model(kind, **changes), tiny.ids()
        qat.prepare(net, qat.LayerSpec("nvfp4"))
        qat.fuse(net)
        twin, found = copy.deepcopy(net).to(device), []
        for model in (twin, net):
            loss = qat.lm_loss(model, {"input_ids": ids, "labels": ids.where(ids % 3 > 0, -100)})
            loss.backward()
            found.append(
                {"loss": loss.detach().cpu()}
                | {n: p.grad.cpu() for n, p in model.named_parameters()}
            )
        close(*found, 1e-3)
    others = (
        (nn.Conv2d(32, 8, 3), torch.randn(2, 32, 5, 5)),
        (nn.TransformerEncoderLayer(32, 4, 64, dropout=0), torch.randn(5, 2, 32)),
        (nn.Embedding(9, 32), torch.tensor([1, 5])),
    )
    for layer, x in others:
        net = nn.Sequential(layer)
        qat.prepare(net, qat.Plan([("0", qat.LayerSpec("mxfp4"))]))
        expected = net(x)
        (found := net.to(device)(x.to(device))).sum().backward()
        close(found.cpu(), expected, 1e-2)


def few_launches(device, settings):
    """At SmolLM2-135M's widths."""
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 64,
    }
    counts, ids = [], tiny.ids().to(device)
    for spec in (None, "w4a4"):
        net = tiny.model(num_hidden_layers=4).to(device)
        if spec:
            qat.prepare(net, spec)
        optimizer = torch.optim.AdamW(net.parameters(), fused=True)
        for _ in range(2):
            with Launches() as launches:
                net(ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        counts.append(launches.count)
    assert counts[1] <= 1.5 * counts[0], counts

    net = tiny.model(num_hidden_layers=1, **sizes).to(device)
    qat.prepare(net, qat.LayerSpec("int4g32"))
    with Launches() as launches:
        qat.initialise(net, [tiny.ids(2, 64)])
    assert launches.count <= (6 * 576 + 1536) / 4, launches.count


def gptq_on_experts(device, experts, width=64):
    """Returns the operations and the waits of GPTQ on a block with so many experts."""
    sizes = {"hidden_size": width, "moe_intermediate_size": width // 2, "num_experts": experts}
    net = tiny.model("qwen3_moe", num_hidden_layers=1, **sizes).to(device)
    qat.prepare(net, qat.Plan([("experts", qat.LayerSpec("nvfp4"))]))
    with waits(device) as found, Launches() as launches:
        qat.initialise(net, [tiny.ids(8, 128)])
    return launches.count, len(found)


def experts_go_in_batches(device, settings):
    gptq_on_experts(device, 8)  # This fills caches.
    (few, few_waits), (many, many_waits) = (gptq_on_experts(device, count) for count in (8, 64))
    assert many <= 1.2 * few and many_waits == few_waits, (few, many, few_waits, many_waits)


def the_stages(device, settings):
    batches = tiny.batches(2)
    for kind, where in (("llama", None), ("gpt_neox", device), ("mixtral", None)):
        teacher = tiny.model(kind).to("cpu" if where else device)
        net = copy.deepcopy(teacher)
        qat.prepare(net, qat.LayerSpec("int3g32", "fp8:tensor"))
        qat.calibrate_inputs(net, batches)
        before = qat.evaluate(net, batches, teacher).kl
        qat.reshape(net, batches, device=where)
        qat.initialise(net, batches, device=where)
        qat.reconstruct(net, batches[:1], teacher, steps=1, device=where)
        assert qat.evaluate(net, batches, teacher).kl < before
    net = tiny.model().to(device)
    qat.prepare(net, qat.LayerSpec("int8", sparsity=0.3))
    qat.prepare(net, qat.Plan([("o_proj", qat.LayerSpec(sparsity=0.3))]))
    qat.reshape(net, batches[:1])


def calibration_and_conversion(device, settings):
    net, batches = tiny.model().to(device), [tiny.ids(1)]
    ratios = qat.calibrate_sparsity(net, batches, 0.3)
    assert qat.calibrate_thresholds(net, batches, ratios).keys() == ratios.keys()
    assert qat.search_plan(net, batches, ["int3g32", "int8"], 5).rules
    ranking = qat.calibrate_mixfp(net, batches, "mxfp4")
    for convert in (
        lambda: qat.replace_sparse_linear(net, ratios),
        lambda: qat.replace_sparse_quant_linear(net, "hif4", calibration_dict=ratios),
        lambda: qat.replace_linear_mixfp(net, "mxfp4", "mxfp8", 0.5, errors=ranking),
        lambda: qat.replace_linear(net, "nvfp4"),
        lambda: qat.assign_qparams(net, "int4g32"),
        lambda: qat.set_fastforward(net),
        lambda: qat.fuse(net),
        lambda: qat.unfuse(net),
    ):
        convert()
        (loss := qat.lm_loss(net, batches[0])).backward()
        assert loss.isfinite()


def saving_and_exports(device, settings):
    tokenizer, ids = tiny.tokenizer(), tiny.ids()
    for desc, target in (
        ("q4_0", "gguf"),
        ("nvfp4", "gguf"),
        ("uint4g32", "compressed-tensors"),
        ("nvfp4", "compressed-tensors"),
        ("hif4", "packed"),
    ):
        net = tiny.model().to(device)
        qat.prepare(net, qat.LayerSpec(desc))
        qat.add_adapters(net, "lora", 2)
        qat.merge_adapters(net)
        assert qat.export(net, desc + target, target, tokenizer=tokenizer).nbytes
    qat.save(net, "saved")
    expected = net(ids.to(device)).logits.cpu()
    loaded = qat.load("saved"), qat.load("hif4packed")
    mapped = transformers.AutoModelForCausalLM.from_pretrained(
        "hif4packed", device_map={"": device}, use_kernels=False
    )
    for model in (*(model.to(device) for model in loaded), mapped):
        same(model(ids.to(device)).logits.cpu(), expected)


def is_upload(place):
    """CUDA also reports a copy from the host as a wait. Each batch needs one."""
    file, _, line = place.rpartition(":")
    return re.search(r"\.to\([\w.]*device\b", linecache.getline(file, int(line))) is not None


def a_run_and_every_command(device, settings):
    step, counts = loop.Loop._step, []

    def counting(*arguments):
        with waits(device) as found:
            result = step(*arguments)
        if device.type == "cuda":
            found = [place for place in found if not is_upload(place)]
        counts.append(found)
        return result

    loop.Loop._step = counting
    small = {"steps": 3, "calibration_tokens": 128, "eval_windows": 2}
    given = settings | small | {"inputs": "nvfp4", "mixed_precision": "bf16", "export": "packed"}
    given |= {"stages": "reshape,initialise,reconstruct,train", "reconstruct_steps": 1}
    assert f"on {device}" in command("train", **given | {"stop_after": 2})[1]
    command("train", "--resume", output=given["output"])
    assert len(counts) == 3 and len(counts[1]) == 1, counts
    for trainable, precision in (("scales", "fp16"), ("lora", "no")):
        changes = {"output": trainable, "trainable": trainable, "mixed_precision": precision}
        stand_in.has_float64 = precision == "fp16"  # torch's scaler spares only Apple's by name
        qat.train(**settings | small | changes, stages="train", cache_teacher=trainable == "lora")

    data = {key: settings[key] for key in ("model", "data", "seq_len")} | {
        "calibration_tokens": 32,
        "eval_windows": 1,
    }
    logs = [
        command("eval", settings["output"]),
        command(
            "eval", **data | {"data": "null", "sample_tokens": 16, "seq_len": 8}, inputs="nvfp4"
        ),
        command("export", settings["output"], output="exported", format="compressed-tensors"),
        command("compare", **data, formats="int4g32"),
        *(command("calibrate", kind, **data) for kind in ("sparsity", "mixfp", "budget")),
    ]
    assert all(f"Working on {device}" in log for _, log in logs)
    assert "Working on cpu" in command("eval", settings["output"], device="cpu")[1]
    assert "nvfp4" in command("formats", "nvfp4", device=device)[0]
    assert str(device) in command("info")[0]


def other_tasks(device, settings):
    tokenizer, small = tiny.tokenizer(), {"steps": 1, "calibration_tokens": 64, "eval_windows": 1}
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    Path("lines.txt").write_text("\n".join(tiny.sentences(60)))
    for kind, task in (("bert", "masked-lm"), ("bert", "embeddings"), ("t5", "seq2seq")):
        net = tiny.model(kind)
        net = transformers.AutoModel.from_config(net.config) if task == "embeddings" else net
        net.save_pretrained(task)
        tokenizer.save_pretrained(task)
        changes = {"model": task, "output": f"{task}-run", "data": "lines.txt", "seq_len": 8}
        assert qat.train(**settings | small | changes)["losses"]
    sizes = {"float_epochs": 1, "epochs": 0, "batch_size": 512, "image_size": 8}
    assert f"Working on {device}" in command("classify", **sizes, output="digits")[1]


SCENARIOS = [
    "the_reference_too",
    "experts_go_in_batches",
    *("the_stand_in_itself", "formats", "no_step_waits", "planted_faults_are_found"),
    *("layers_match_the_cpu", "few_launches", "the_stages", "calibration_and_conversion"),
    *("saving_and_exports", "a_run_and_every_command", "other_tasks"),
]
