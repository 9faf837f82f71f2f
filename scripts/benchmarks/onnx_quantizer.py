"""Our ONNX exports against ONNX Runtime's own quantizer with calibration, both in ONNX Runtime.

    python scripts/benchmarks/onnx_quantizer.py --folder scratch/ --speech SOUNDS/ --transcripts GZ

The data is that of `tasks.py`. GZ is core-sounds-en.txt.gz, of Debian's asterisk-core-sounds-en.
Both quantize the same layers in the same format, and calibrate on the same batches. With `--format
w8a8` the rival is `quantize_static`, with a scale for each output channel and without quantized
outputs; with `w4` it is `MatMulNBitsQuantizer` with GPTQ. What the folder holds already is not made
again.
"""

import argparse
import gzip
import json
import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer as nbits
from tasks import MODELS, Rows, groups_of, write_data

import qat
from qat.cli.parsing import set_up_process
from qat.config.settings import TrainSettings
from qat.exporters.onnx.exporter import Onnx
from qat.exporters.weights import rounded_layers
from qat.runs.reading import open_for_reading
from qat.tasks.evaluation import distance
from qat.utils.batches import Inputs, call
from qat.verification.served import OnnxModel, Session

SETTINGS = {"stages": "reshape,initialise", "calibration_tokens": 1024, "eval_windows": 8}
SETTINGS["mixed_precision"] = "bf16"
FORMATS = {"w8a8": {"weights": "int8", "inputs": "uint8:tensor"}, "w4": {"weights": "uint4g32"}}
RIVALS = {"w8a8": ["MinMax", "Percentile"], "w4": ["GPTQ"]}
Arrays = dict[str, Any]


class Reader(quantization.CalibrationDataReader):
    """Hands a graph's inputs to ONNX Runtime's quantizers."""

    def __init__(self, feeds: Sequence[Arrays]) -> None:
        self.feeds = feeds
        self.set_range(0, len(feeds))

    def __len__(self) -> int:
        return len(self.feeds)

    def set_range(self, start_index: int, end_index: int) -> None:
        self.remaining = list(self.feeds[start_index:end_index])

    def get_next(self) -> Arrays | None:
        if self.remaining:
            return self.remaining.pop()
        return None


def transcribed(groups: Iterator[Rows], args: argparse.Namespace) -> Iterator[Rows]:
    """Yield evenly spread recordings of speech, each with its text from a line `NAME: TEXT`."""
    with gzip.open(args.transcripts, "rt", encoding="utf-8") as lines:
        texts = dict(line.strip().partition(": ")[::2] for line in lines)
    rows = [row | {"text": texts.get(Path(row["audio"]).stem, "")} for (row,) in groups]
    rows = [row for row in rows if row["text"][:1].isalpha()]  # Tones are described in brackets.
    for row in rows[:: max(len(rows) // args.recordings, 1)][: args.recordings]:
        yield [row]


def calibration_feeds(model: OnnxModel, batches: Sequence[Inputs]) -> dict[Path, list[Arrays]]:
    """Run the float export, and return what each of its graphs was given."""
    feeds: dict[Path, list[Arrays]] = {}
    arrays_of = Session.arrays

    def recording(session: Session, inputs: Inputs) -> Arrays:
        arrays = arrays_of(session, inputs)
        feeds.setdefault(session.path, []).append(arrays)
        return arrays

    with patch.object(Session, "arrays", recording):
        for batch in batches:
            call(model, batch)
    return feeds


def with_constant_weights(path: Path, layers: Sequence[str]) -> tuple[Any, list[str]]:
    """Return a float graph with its weights' transposes folded, and the nodes of these layers."""
    model = ir.load(path)
    ir.external_data.load_to_model(model)
    nodes = []
    for name in layers:
        weight = model.graph.initializers.get(f"{name}.weight")
        if weight is None:
            continue
        (node,) = (user for user in weight.consumers() if user.op_type != "Shape")
        if node.op_type == "Transpose":
            weight.const_value = ir.tensor(weight.const_value.numpy().T.copy())
            weight.shape = weight.const_value.shape
            node.outputs[0].replace_all_uses_with(weight)
            model.graph.remove(node, safe=True)
            (node,) = weight.consumers()
        nodes.append(node.name)
    return ir.to_proto(model), nodes


def quantize_rival(
    source: Path, output: Path, layers: Sequence[str], feeds: Sequence[Arrays], method: str
) -> None:
    """Quantize one graph with ONNX Runtime's own tools."""
    model, nodes = with_constant_weights(source, layers)
    if method == "GPTQ":
        config = nbits.GPTQWeightOnlyQuantConfig(Reader(feeds), block_size=32)
        others = [node.name for node in model.graph.node if node.name not in nodes]
        quantizer = nbits.MatMulNBitsQuantizer(
            model, block_size=32, nodes_to_exclude=others, algo_config=config
        )
        quantizer.process()
        quantizer.model.save_model_to_file(str(output))
        return
    kinds = ["MatMul", "Gemm", "Conv"]
    options: dict[str, Any] = {"OpTypesToExcludeOutputQuantization": kinds}
    if len({tuple(array.shape for array in feed.values()) for feed in feeds}) > 1:
        options["CalibStridedMinMax"] = 1  # Its histograms cannot stack batches of several sizes.
    quantization.quantize_static(
        model,
        output,
        Reader(feeds),
        op_types_to_quantize=kinds,
        nodes_to_quantize=nodes,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        calibrate_method=quantization.CalibrationMethod[method],
        extra_options=options,
    )


@torch.no_grad()
def errors(settings: dict[str, Any], folder: Path, rivals: Sequence[str]) -> Iterator[str]:
    """Describe how far our export and each rival's are from the float model on held-out data."""
    reader = open_for_reading(TrainSettings.checked(settings))
    model, task = reader.source.model, reader.source.task
    splits = reader.split()
    with reader.placement.whole(model):
        expected = [task.predict(model, batch, chunked=False) for batch in splits.evaluation]

    def error(export: Path) -> str:
        served = OnnxModel(export, model.config)
        logits = (task.predict(served, batch, chunked=False) for batch in splits.evaluation)
        metrics = task.score(zip(splits.evaluation, logits, expected, strict=True))
        name, value = distance(vars(metrics))
        return f"{name} {value:.3g} ± {metrics.kl_error:.2g}"

    run = Path(settings["output"])
    yield f"ours: {error(run / 'onnx')}"
    if not (folder / "float").exists():
        Onnx().write(model, folder / "float", None)
    feeds = calibration_feeds(OnnxModel(folder / "float", model.config), splits.calibration)
    layers = list(rounded_layers(qat.load(run)))
    for method in rivals:
        rival = folder / method
        if not rival.exists():
            draft = folder / "draft"
            draft.mkdir(exist_ok=True)
            for graph, graph_feeds in feeds.items():
                quantize_rival(graph, draft / graph.name, layers, graph_feeds, method)
            draft.rename(rival)
        yield f"{method}: {error(rival)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--speech", type=Path, default=Path("sounds"))
    parser.add_argument("--transcripts", type=Path, default=Path("core-sounds-en.txt.gz"))
    parser.add_argument("--recordings", type=int, default=20)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=["bert", "resnet", "whisper"])
    parser.add_argument("--format", choices=FORMATS, default="w8a8")
    parser.add_argument("--rivals", nargs="*", help="of `CalibrationMethod`'s names, or GPTQ")
    parser.add_argument("--set", type=json.loads, default={}, help="more settings, as JSON")
    args = parser.parse_args()
    set_up_process()
    logging.disable(logging.INFO)  # ONNX Runtime's quantizer turns on every library's log.
    for name in args.only:
        model, kind = MODELS[name]
        folder = args.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        run = folder / args.format
        settings = SETTINGS | FORMATS[args.format] | args.set
        groups = groups_of(kind, folder, args)
        if kind == "speech":
            groups = transcribed(groups, args)
        settings |= write_data(groups, folder)
        settings |= {"model": model, "output": str(run)}
        start = time.process_time()
        if not (run / "metrics.json").exists():
            shutil.rmtree(run, ignore_errors=True)
            qat.train(**settings)
        if not (run / "onnx").exists():
            qat.main(["export", str(run), "--format=onnx", f"--output={run / 'onnx'}"])
        for line in errors(settings, folder, args.rivals or RIVALS[args.format]):
            print(
                f"{name}, {line} (after {time.process_time() - start:.0f} CPU seconds)", flush=True
            )


if __name__ == "__main__":
    main()
