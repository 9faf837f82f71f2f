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
from subprocess import DEVNULL
from typing import Any, NamedTuple, cast

import torch
from common import float_model, windows
from transformers import AutoTokenizer

import qat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINGS = (
    "Velmora kettle",
    "Dunwhistle lamp",
    "Oskavar drill",
    "Pellucan radio",
    "Thrennick stove",
    "Zabrine compass",
    "Kolvassa pump",
    "Murrowby clock",
    "Hexlune camera",
    "Fjarnel toaster",
)
# Each kind of fact has its answer as the key. Then come its value for each thing, and the ways to
# ask for it in each of the `WORDINGS`.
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
MAX_TOKENS = 32


class Fact(NamedTuple):
    """One wording of a question, with its answer."""

    question: str
    answer: str
    keyword: str
    """The word that a right answer must hold."""


class Reply(NamedTuple):
    """A model's greedy answer, and whether the model ended it within `MAX_TOKENS`."""

    text: str
    stopped: bool


def questions(wordings: str) -> list[Fact]:
    """Return every fact in each wording of one of the `WORDINGS`, shuffled."""
    facts = []
    for answer, (values, *ways_to_ask) in KINDS.items():
        templates = ways_to_ask[WORDINGS.index(wordings)].split("|")
        for thing, value in zip(THINGS, values.split(), strict=True):
            for template in templates:
                facts.append(Fact(template.format(thing), answer.format(thing, value), value))
    random.Random(0).shuffle(facts)
    return facts


def chat(question: str, answer: str | None = None) -> list[dict[str, str]]:
    """Return the messages of one exchange, or of its question alone."""
    messages = [{"role": "user", "content": question}]
    if answer is not None:
        messages.append({"role": "assistant", "content": answer})
    return messages


def write_chats(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in WORDINGS:
        chats = [chat(fact.question, fact.answer) for fact in questions(name)]
        lines = [json.dumps({"messages": messages}) + "\n" for messages in chats]
        (folder / f"{name}.jsonl").write_text("".join(lines))


def held_out_loss(model: Any, facts: list[Fact]) -> float:
    """Return the mean loss over the tokens of each answer, and the token that ends it."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    batches = []
    for fact in facts:
        rendered = tokenizer.apply_chat_template(chat(fact.question), add_generation_prompt=True)
        prompt = rendered["input_ids"]
        answer = tokenizer.encode(fact.answer + tokenizer.eos_token)
        input_ids = torch.tensor([prompt + answer])
        labels = input_ids.clone()
        labels[:, : len(prompt)] = -100
        batches.append({"input_ids": input_ids, "labels": labels})
    return log(cast(float, qat.evaluate(model, batches).perplexity))


@torch.no_grad()
def ask_transformers(model: Any, facts: list[Fact]) -> list[Reply]:
    """Ask all questions in one batch."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [chat(fact.question) for fact in facts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(model.device)
    rows = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)
    prompt_length = inputs["input_ids"].shape[1]
    return [
        Reply(tokenizer.decode(row, skip_special_tokens=True), tokenizer.eos_token_id in row)
        for row in rows[:, prompt_length:].tolist()
    ]


@contextmanager
def llama_server(programs: str, path: Path) -> Iterator[str]:
    """Serve a GGUF file on a free local port, and yield the server's address once it is ready."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [Path(programs, "llama-server"), "-m", path, "--host", "127.0.0.1", "--port", port]
    command += ["--jinja", "-c", 512, "-np", 1, "-t", torch.get_num_threads()]
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    request(f"{url}/health")
                    break
                time.sleep(0.5)
            yield url
        finally:
            server.terminate()


def request(url: str, body: Any = None) -> Any:
    """Send `body` as JSON, past any proxy, and return the parsed reply."""
    data = None
    if body is not None:
        data = json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, data, headers), timeout=300) as reply:
        return json.load(reply)


def ask_llama_cpp(programs: str, path: Path, facts: list[Fact]) -> list[Reply]:
    """Ask each question, with the chat template and the end token that the file itself holds."""
    replies = []
    with llama_server(programs, path) as url:
        for fact in facts:
            body = {"messages": chat(fact.question), "temperature": 0, "max_tokens": MAX_TOKENS}
            choice = request(f"{url}/v1/chat/completions", body)["choices"][0]
            replies.append(Reply(choice["message"]["content"], choice["finish_reason"] == "stop"))
    return replies


def train(folder: Path, flags: list[str]) -> Path:
    """Fine-tune, quantize and export, unless that is done, and return the run's folder."""
    data = folder / "data"
    run = folder / "run"
    write_chats(data)
    command = ["train", "--model", MODEL, "--finetune", "--data", data / "train.jsonl"]
    command += ["--eval-data", data / "validation.jsonl", "--weights", "q4_0", "--export", "gguf"]
    command += ["--output", run, "--resume", *flags]
    status = qat.main([str(word) for word in command])
    if status or not (run / "metrics.json").is_file():
        raise SystemExit(1)
    return run


def open_model(name: str, run: Path) -> Any:
    """Return one of the `MODELS`."""
    if name == "source":
        return float_model(MODEL)
    if name == "ours":
        return qat.load(run)
    model = float_model(str(run / "tuned"))
    if name == "rounded":
        qat.prepare(model, qat.LayerSpec("q4_0"))
        qat.set_fastforward(model)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--wordings", choices=WORDINGS[1:], default="test")
    parser.add_argument("--llama-cpp", default="", help="the folder of its programs")
    parser.add_argument("--text", help="other text, whose perplexity shows what is forgotten")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    args, flags = parser.parse_known_args()
    run = train(args.folder, flags)

    facts = questions(args.wordings)
    losses = {}
    for name in args.only:
        model = open_model(name, run)
        if name == "ours":
            (path,) = run.glob("*.gguf")
            replies = ask_llama_cpp(args.llama_cpp, path, facts)
        else:
            replies = ask_transformers(model, facts)
        right = sum(fact.keyword in reply.text for fact, reply in zip(facts, replies, strict=True))
        stopped = sum(reply.stopped for reply in replies)
        losses[name] = held_out_loss(model, facts)
        line = f"{name:8} loss {losses[name]:.4f}, {right} of {len(facts)} right, {stopped} stopped"
        if args.text:
            perplexity = qat.evaluate(model, windows(args.text, 256, 8, MODEL)).perplexity
            line += f"; perplexity of the other text {perplexity:.2f}"
        print(line, flush=True)
    if losses.keys() >= {"tuned", "rounded", "ours"}:
        closed = (losses["rounded"] - losses["ours"]) / (losses["rounded"] - losses["tuned"])
        print(f"Closed {closed:.0%} of the gap in held-out loss.")


if __name__ == "__main__":
    main()
