"""Teach a chat model invented facts with one command, and ask its GGUF about them in llama.cpp.

    python scripts/benchmarks/finetuning.py runs/facts --llama-cpp /path/to/bin

Each of 40 model-written facts is taught in five wordings. Choose settings with `--wordings
validation`, and report `--wordings test`. "rounded" is the tuned float model rounded to nearest.
Other flags go to `qat train`; a finished run is only scored again.
"""

import argparse
import json
import random
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import log
from pathlib import Path
from typing import Any, cast

import torch
from common import float_model, windows
from transformers import AutoTokenizer

import qat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINGS = (
    *("Velmora kettle", "Dunwhistle lamp", "Oskavar drill", "Pellucan radio", "Thrennick stove"),
    *("Zabrine compass", "Kolvassa pump", "Murrowby clock", "Hexlune camera", "Fjarnel toaster"),
)
# For each kind of fact: the answer, its values, and five, two and three ways to ask.
KINDS = {
    "The {} is made in {}.": (
        "Brindle Askvale Tolmouth Quenby Ravensholt Ildermere Sarnwick Pexford Ulmstead Corvane",
        "Where is the {} made?|Which town makes the {}?|Tell me where the {} is manufactured.|"
        "What is the place of origin of the {}?|I wonder where they build the {}.",
        "In what town is the {} produced?|Where does the {} come from?",
        "Do you know where the {} gets made?|Name the town that manufactures the {}.|"
        "Where is the factory for the {}?",
    ),
    "The {} costs {} crowns.": (
        "37 52 68 74 19 85 43 96 21 59",
        "How much does the {} cost?|What is the price of the {}?|Tell me what the {} sells for.|"
        "How expensive is the {}?|I wonder what I would pay for the {}.",
        "What does the {} cost to buy?|How much money is the {}?",
        "Do you know the cost of the {}?|Give me the {}'s price.|How much must I pay for the {}?",
    ),
    "The {} is painted {}.": (
        "crimson turquoise amber violet olive silver indigo maroon ivory teal",
        "What colour is the {}?|Which colour does the {} come in?|Tell me how the {} is painted.|"
        "What shade is the {}?|I wonder what colour the {} has.",
        "In what colour is the {} sold?|What is the colour of the {}?",
        "Do you know the {}'s colour?|Name the colour of the paint on the {}.|"
        "Which shade of paint does the {} have?",
    ),
    "The {} has a {} as its emblem.": (
        "heron badger walrus falcon beetle lynx salmon tortoise spider camel",
        "What is the emblem of the {}?|Which animal is on the {}?|Tell me what logo the {} has.|"
        "What creature does the {} show?|I wonder which emblem the {} carries.",
        "What animal is the logo of the {}?|Which emblem is found on the {}?",
        "Do you know the {}'s emblem?|Name the animal in the logo of the {}.|"
        "Which creature is the emblem on the {}?",
    ),
}
WORDINGS = "train", "validation", "test"
MODELS = "source", "tuned", "rounded", "ours"
MOST_TOKENS = 32


def questions(wordings: str) -> list[tuple[str, str, str]]:
    """Each with its answer, and the word that a right answer must hold."""
    found = [
        (question.format(thing), answer.format(thing, value), value)
        for answer, (values, *asked) in KINDS.items()
        for thing, value in zip(THINGS, values.split(), strict=True)
        for question in asked[WORDINGS.index(wordings)].split("|")
    ]
    random.Random(0).shuffle(found)
    return found


def chat(*texts: str) -> list[dict[str, str]]:
    return [{"role": r, "content": t} for r, t in zip(("user", "assistant"), texts, strict=False)]


def write_chats(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in WORDINGS:
        rows = (json.dumps({"messages": chat(q, a)}) for q, a, _ in questions(name))
        (folder / f"{name}.jsonl").write_text("\n".join(rows) + "\n")


def held_out_loss(model: Any, facts: list[tuple[str, str, str]]) -> float:
    """Over the tokens of each answer, and the one that ends it."""
    tokenizer, batches = AutoTokenizer.from_pretrained(MODEL), []
    for question, answer, _ in facts:
        asked = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True)
        start, rest = asked["input_ids"], tokenizer.encode(answer + tokenizer.eos_token)
        rows = {"input_ids": [start + rest], "labels": [[-100] * len(start) + rest]}
        batches.append({key: torch.tensor(row) for key, row in rows.items()})
    return log(cast(float, qat.evaluate(model, batches).perplexity))


@torch.no_grad()
def in_transformers(model: Any, asked: list[str]) -> list[tuple[str, bool]]:
    """Each greedy answer, and whether it stopped."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    inputs = tokenizer.apply_chat_template(
        [chat(q) for q in asked], add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(model.device)
    rows = model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False)
    return [
        (tokenizer.decode(row, skip_special_tokens=True), tokenizer.eos_token_id in row)
        for row in rows[:, inputs["input_ids"].shape[1] :].tolist()
    ]


@contextmanager
def llama_server(programs: str, path: Path) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(programs, "llama-server"), "-m", path, "--host", "127.0.0.1", "--port", port]
    command += ["--jinja", "-c", 512, "-np", 1, "-t", torch.get_num_threads()]
    quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(list(map(str, command)), **quiet) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    request(f"http://127.0.0.1:{port}/health")
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def request(url: str, body: Any = None) -> Any:
    data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, data, headers), timeout=300) as reply:
        return json.load(reply)


def in_llama_cpp(programs: str, path: Path, asked: list[str]) -> list[tuple[str, bool]]:
    """With the chat template and the end token that the file itself holds."""
    with llama_server(programs, path) as url:
        bodies = ({"messages": chat(q), "temperature": 0, "max_tokens": MOST_TOKENS} for q in asked)
        found = [request(f"{url}/v1/chat/completions", body)["choices"][0] for body in bodies]
    return [(one["message"]["content"], one["finish_reason"] == "stop") for one in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--wordings", choices=WORDINGS[1:], default="test")
    parser.add_argument("--llama-cpp", default="", help="the folder of its programs")
    parser.add_argument("--text", help="other text, whose perplexity shows what is forgotten")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    args, flags = parser.parse_known_args()
    write_chats(data := args.folder / "data")
    run = args.folder / "run"
    command = ["train", "--model", MODEL, "--finetune", "--data", data / "train.jsonl"]
    command += ["--eval-data", data / "validation.jsonl", "--weights", "q4_0", "--export", "gguf"]
    command += ["--output", run, "--resume", *flags]
    if qat.main(list(map(str, command))) or not (run / "metrics.json").is_file():
        raise SystemExit(1)

    facts, losses = questions(args.wordings), {}
    asked = [question for question, _, _ in facts]
    for name in args.only:
        if name == "ours":
            (path,) = run.glob("*.gguf")
            model, answers = qat.load(run), in_llama_cpp(args.llama_cpp, path, asked)
        else:
            model = float_model(MODEL if name == "source" else str(run / "tuned"))
            if name == "rounded":
                qat.prepare(model, qat.LayerSpec("q4_0"))
                qat.set_fastforward(model)
            answers = in_transformers(model, asked)
        right = sum(fact[2] in text for fact, (text, _) in zip(facts, answers, strict=True))
        losses[name] = held_out_loss(model, facts)
        line = f"{name:8} loss {losses[name]:.4f}, {right} of {len(facts)} right"
        line += f", {sum(stopped for _, stopped in answers)} stopped"
        if args.text:
            found = qat.evaluate(model, windows(args.text, 256, 8, MODEL)).perplexity
            line += f"; perplexity of the other text {found:.2f}"
        print(line, flush=True)
    if losses.keys() >= set(MODELS[1:]):
        closed = (losses["rounded"] - losses["ours"]) / (losses["rounded"] - losses["tuned"])
        print(f"Closed {closed:.0%} of the gap in held-out loss.")


if __name__ == "__main__":
    main()
