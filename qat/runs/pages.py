"""The self-contained HTML pages of a comparison and of a run, and the tables that they share with
the terminal."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from qat.runs import charts
from qat.methods.sensitivity import Harm
from qat.runs.comparison import Outcome
from qat.utils.files import PathLike, staged

Table = tuple[list[str], list[list[str]]]

_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;max-width:760px;margin:2em auto;padding:0 1em;color:#222}
h1{font-size:1.5em;overflow-wrap:anywhere}h2{font-size:1.15em;margin-top:2em}h3{font-size:1em}
table{border-collapse:collapse}td,th{padding:2px 12px 2px 0;text-align:left;white-space:nowrap}
th{border-bottom:1px solid #bbb}small{color:#666}pre{white-space:pre-wrap}
.heat{width:100%;table-layout:fixed}.heat td{padding:0;height:18px;border:1px solid #fff}
.heat th{font:12px system-ui;border:0;padding:0}.heat th:first-child{width:170px}
svg text{font-size:12px;fill:#333}line{stroke:#e4e4e4}circle{fill:#c8401a}
polyline{fill:none;stroke:#c8401a;stroke-width:1.5}
"""


def metrics_table(results: Mapping[str, Mapping[str, Any]]) -> Table:
    """Each figure with its standard error."""

    def shown(result: Mapping[str, Any], key: str, form: str) -> str:
        value, error = result.get(key), result.get(f"{key}_error")
        return "-" if value is None else f"{value:{form}}" + (f" ± {error:{form}}" if error else "")

    forms = {"perplexity": ".2f", "kl": ".4f", "top1": ".1%"}
    rows = [[name, *(shown(r, *form) for form in forms.items())] for name, r in results.items()]
    return ["model", "perplexity", "KL to float", "top-1 agreement"], rows


def run_table(metrics: Mapping[str, Any]) -> Table:
    stages = {f"  {name}": result for name, result in metrics["stages"].items()}
    results = (
        {key: metrics[key] for key in ("float", "rounded")}
        | stages
        | {"trained": metrics["trained"]}
    )
    header, rows = metrics_table(results)
    for row, (name, result) in zip(rows, results.items(), strict=True):
        note = f"{result['seconds']:.0f} s" if name in stages and "seconds" in result else ""
        undone = ", undone" if result.get("kept") is False else ""
        row.append("skipped" if "skipped" in result else note + undone)
    return [*header, "time"], rows


def comparison_table(outcomes: Sequence[Outcome]) -> Table:
    header, rows = metrics_table({outcome.label: vars(outcome.metrics) for outcome in outcomes})
    sizes = [[f"{outcome.bits:.3g}", f"{outcome.megabytes:.1f}"] for outcome in outcomes]
    rows = [[row[0], *size, *row[1:]] for row, size in zip(rows, sizes, strict=True)]
    return ["format", "bits", "MB", *header[1:]], rows


def write_comparison_page(
    path: PathLike, model: str, outcomes: Sequence[Outcome], harm: Harm
) -> None:
    points = [(outcome.megabytes, outcome.metrics.kl or 0, outcome.label) for outcome in outcomes]
    _write(
        path,
        f"Formats for {model}",
        "<p>Rounded to nearest, without training. What is not quantized counts as 16 bits.</p>",
        charts.table(*comparison_table(outcomes)),
        "<h2>KL against size</h2>",
        charts.scatter(points, "size (MB)", "KL to float"),
        _harm_section(harm, [outcome.label for outcome in outcomes[1:]]),
    )


def write_run_page(
    path: PathLike, model: str, metrics: Mapping[str, Any], harm: Harm | None
) -> None:
    sample = metrics["sample"]
    _write(
        path,
        f"Training {model}",
        charts.table(*run_table(metrics)),
        "<h2>Training loss</h2>" if metrics["losses"] else "",
        charts.curve(metrics["losses"], "step", "loss"),
        f"<h2>Sample</h2><pre><b>{escape(sample['prompt'])}</b>{escape(sample['continuation'])}</pre>",
        "" if harm is None else _harm_section(harm, ["Plain rounding, before any stage"]),
    )


def _harm_section(harm: Harm, labels: Sequence[str]) -> str:
    everything = [float(value) for costs in harm.costs.values() for value in costs]
    parts = ["<h2>Harm by layer</h2><p>The estimated KL from quantizing that layer alone.</p>"]
    for index, label in enumerate(labels):
        costs = {name: float(values[index]) for name, values in harm.costs.items()}
        parts += [
            f"<h3>{escape(label)}</h3>",
            charts.heat_map(costs, min(everything), max(everything)),
        ]
    parts.append(
        "<h2>Outliers in the activations</h2><p>The RMS of each layer's largest input channel, "
        "over that of its median channel.</p>"
    )
    return "".join(parts) + charts.heat_map(harm.outliers, 1, max(harm.outliers.values()))


def _write(path: PathLike, title: str, *sections: str) -> None:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"<title>{escape(title)}</title><style>{_STYLE}</style>"
    body = f"<h1>{escape(title)}</h1>{''.join(sections)}"
    with staged(path) as draft:
        draft.write_text(
            f'<!doctype html><html lang="en">{head}<body>{body}</body></html>\n', "utf-8"
        )
