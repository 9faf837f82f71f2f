"""`qat chat` with an export, in the runtime that it is for."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any, cast

import torch

from qat.tasks.conversation import Conversation, Turn
from qat.tasks.writing import CUT
from qat.utils.batches import longest_sequence
from qat.verification.served import Served

_SERVER = "llama-server"
_ENDS_IN_NO_TEXT = "Failed to parse input"
"""The server's error when an answer comes to bytes that are no UTF-8, as half a character is."""
_SECONDS_BETWEEN_TRIES = 0.1


class ServedConversation(Conversation):
    """A chat with a `Served` model, which gives logits and leaves the sampling to us."""

    def _generate(
        self, prompt: list[int], ends: list[int], write: Callable[[str], object]
    ) -> list[int]:
        feed = cast(Served, self.model).start()
        answer: list[int] = []
        written = ""
        for _ in range(min(self.max_tokens, longest_sequence(self.model) - len(prompt))):
            logits = feed(answer[-1:] or prompt)[-1]
            if self.temperature:
                answer.append(int(torch.multinomial((logits / self.temperature).softmax(-1), 1)))
            else:
                answer.append(int(logits.argmax()))
            # A character may span several tokens, and shows as a replacement until it is whole.
            text = self.tokenizer.decode(answer, skip_special_tokens=True).rstrip("\ufffd")
            write(text[len(written) :])
            written = text
            if answer[-1] in ends:
                break
        return answer


@dataclass
class LlamaConversation:
    """A chat through llama.cpp's server, with the tokenizer and the template in the GGUF file."""

    address: Path
    has_template: bool
    system: str | None
    max_tokens: int
    temperature: float
    turns: list[Turn] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        if self.system is None:
            return
        if self.system.strip() not in self._render([{"role": "user", "content": "Hello"}]):
            raise ValueError("this model has no template with a system prompt; leave out --system")

    def reply(self, text: str, write: Callable[[str], object]) -> None:
        """Answer `text`, and hand the answer to `write` piece by piece."""
        turns = [*self.turns, {"role": "user", "content": text}]
        request = {
            "prompt": self._render(turns),
            "n_predict": self.max_tokens,
            "temperature": self.temperature,
            "samplers": ["temperature"],
            "seed": int(torch.randint(2**31, ())),
            "stream": True,
        }
        answer = ""
        with _request(self.address, "/completion", request) as response:
            for line in response:
                if not line.startswith(b"data: "):
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event and _ENDS_IN_NO_TEXT in event["error"]["message"]:
                    write(CUT)
                    break
                if "error" in event:
                    raise ValueError(f"llama.cpp: {event['error']['message']}")
                answer += event["content"]
                write(event["content"])
                if event.get("stop_type") == "limit":
                    write(CUT)
        if self.has_template:
            self.turns = [*turns, {"role": "assistant", "content": answer}]

    def _render(self, turns: list[Turn]) -> str:
        if not self.has_template:
            return turns[-1]["content"]
        if self.system is not None:
            turns = [{"role": "system", "content": self.system}, *turns]
        with _request(self.address, "/apply-template", {"messages": turns}) as response:
            return str(json.load(response)["prompt"])


def has_llama_server() -> bool:
    """Tell whether `llama_server` can work here."""
    return shutil.which(_SERVER) is not None and hasattr(socket, "AF_UNIX")


def has_chat_template(path: Path) -> bool:
    """Tell whether a GGUF file has one. Without it, the server would take that of another model."""
    import gguf

    return "tokenizer.chat_template" in gguf.GGUFReader(path).fields


@contextmanager
def llama_server(path: Path) -> Iterator[Path]:
    """Serve a GGUF file on a socket that only this user can reach, and yield its address."""
    # These variables hold the user's defaults for its flags.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_")}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+b") as log:
        address = Path(folder, "server.sock")
        command = [_SERVER, "-m", str(path.resolve()), "--host", str(address), "--parallel", "1"]
        command += ["--offline", "--jinja", "--threads", str(torch.get_num_threads())]
        # In a group of its own, it outlives the Ctrl-C that only cuts an answer short.
        server = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            process_group=0,
        )
        try:
            while not _is_ready(address):
                if server.poll() is not None:
                    log.seek(0)
                    last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise ValueError(f"{_SERVER} cannot open {path}: {last_line}")
                time.sleep(_SECONDS_BETWEEN_TRIES)
            yield address
        finally:
            server.kill()
            server.wait()


def _is_ready(address: Path) -> bool:
    with suppress(OSError, ValueError), _request(address, "/health", None):
        return True
    return False


@contextmanager
def _request(address: Path, route: str, body: dict[str, Any] | None) -> Iterator[HTTPResponse]:
    """Post `body`, or without one get the route. An error of the server is a ValueError."""
    with closing(HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(address))
        if body is None:
            connection.request("GET", route)
        else:
            connection.request("POST", route, json.dumps(body))
        response = connection.getresponse()
        if response.status != 200:
            raise ValueError(f"llama.cpp: {json.load(response)['error']['message']}")
        yield response
