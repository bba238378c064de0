"""SmolLM2-1.7B with each method of speculation against none. Every answer must be the same."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from huggingface_hub import snapshot_download

from benchmarks import fleet, server
from benchmarks.figure import Figure
from benchmarks.rounds import Work, alternate, with_client
from benchmarks.server import CONTEXT_TOKENS, BenchmarkError, Server
from pd_operator.loadgen.arrivals import concurrently
from pd_operator.loadgen.client import Answer
from pd_operator.loadgen.workload import Body

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_METHODS = "None", "Ngram", "Draft"
_USELESS = "A draft that is always wrong"
_LETTERS = (
    "Dear Ms. Tenant, the heating in your building will be serviced on Tuesday between nine and "
    "twelve. Our engineer needs to enter every flat, so please leave a key with the caretaker if you "
    "will be away. There will be no hot water on Tuesday morning, and we are sorry for the trouble.",
    "The library closes early on Tuesday, because the new shelves are being delivered. Books that are "
    "due on Tuesday can be left in the box beside the main door, and no fine will be charged. The "
    "reading group will meet in the town hall instead, at the usual time, and everyone is welcome.",
    "Our team will move the billing database on Tuesday night. During the move, customers can read "
    "their invoices but cannot change their payment details. If anything goes wrong, we will return "
    "to the old server within ten minutes and try again a week later. Questions go to the help desk.",
)
_QUESTIONS = (
    "Why is the sky blue?",
    "How do I make a good cup of tea?",
    "What should I see on a weekend in Rome?",
    "Explain what a hash table is.",
    "Give me some advice for a first job interview.",
    "What is the difference between weather and climate?",
    "Write a short story about a lighthouse.",
    "How does a bicycle stay upright?",
    "Which vegetables are easy to grow on a balcony?",
)


def _chat(text: str, tokens: int, **sampling: object) -> Body:
    messages = [{"role": "user", "content": text}]
    return {"messages": messages, "max_tokens": tokens, "temperature": 0, **sampling}


class _Task(NamedTuple):
    title: str
    targets: dict[str, float | None]
    """By the methods that run it."""
    bodies: Sequence[Sequence[Body]]
    """For each round in turn."""
    streams: int = 1
    turns: int = 1
    """In each round. A cost of a few percent shows only in many short turns."""


_REWRITE = "Repeat this text exactly, but with Friday in place of Tuesday.\n\n"
_BATCH = Work("16 streams", 4, 16, requests=16, streams=16)
_TASKS = (
    _Task("Rewriting a text", {"Ngram": 2}, [[_chat(_REWRITE + text, 64)] for text in _LETTERS]),
    _Task(
        "Chat",
        {"Draft": 1.5, "Ngram": 0.97, _USELESS: 0.97},
        [[_chat(text, 64)] for text in _QUESTIONS],
        turns=3,
    ),
    _Task(
        "Chat at temperature 1",
        {"Draft": None},
        [[_chat(text, 64, temperature=1, seed=1)] for text in _QUESTIONS],
    ),
    _Task(
        _BATCH.title,
        {"Draft": None, "Ngram": None},
        [[{**body, "temperature": 1, "seed": n} for body in _BATCH.bodies(n)] for n in range(3)],
        streams=_BATCH.streams,
    ),
)


def run(rounds: int) -> list[Figure]:
    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    model = {"name": MODEL, "dtype": "bfloat16", "maxContextTokens": CONTEXT_TOKENS}
    answers: defaultdict[tuple[str, str], list[list[Answer]]] = defaultdict(list)
    with ExitStack() as stack:
        useless = _useless_draft(Path(stack.enter_context(TemporaryDirectory())))
        specs = {method: {"method": method, "draftModel": server.MODEL} for method in _METHODS}
        specs[_USELESS] = {"method": "Draft", "draftModel": str(useless)}
        fleets = {}
        for number, (method, spec) in enumerate(specs.items()):
            started = fleet.up(f"speculation-{number}", 0, 1, model=model, speculation=spec)
            fleets[method] = stack.enter_context(started)
            fleets[method].pause()
        for task in _TASKS:
            for number, method in alternate(["None", *task.targets], rounds * task.turns):
                with fleets[method].resumed():
                    answers[task.title, method].append(_answers(fleets[method], task, number))

    figures = []
    for task in _TASKS:
        plain = answers[task.title, "None"]
        for method, target in task.targets.items():
            own = answers[task.title, method]
            if list(map(_texts, own)) != list(map(_texts, plain)):
                raise BenchmarkError(f"{method} changed an answer in: {task.title}")
            ours, theirs = ([_rate(each, task) for each in side] for side in (own, plain))
            title = f"{method}: {task.title}"
            figures.append(
                Figure(title, "tokens/s", ours, "no speculation", theirs, at_least=target)
            )
            figures.append(Figure(title, "% of tokens proposed", list(map(_percent_proposed, own))))
    return figures


def _useless_draft(folder: Path) -> Path:
    """The small model, with its final norm negated, so that it proposes its least likely token."""
    from safetensors.torch import load_file, save_file

    source = Path(snapshot_download(server.MODEL, allow_patterns=["*.json", "*.safetensors"]))
    for path in source.glob("*.json"):
        shutil.copy(path, folder)
    tensors = load_file(source / "model.safetensors")
    tensors["model.norm.weight"].neg_()
    save_file(tensors, folder / "model.safetensors")
    return folder


def _answers(worker: Server, task: _Task, number: int) -> list[Answer]:
    bodies = [{**body, "return_token_ids": True} for body in task.bodies[number % len(task.bodies)]]
    answers = with_client(worker, lambda client: concurrently(client.stream, bodies, task.streams))
    for answer in answers:
        if not answer.ok:
            raise BenchmarkError(f"{worker.name} answered {answer.code}: {answer.message}")
    return answers


def _texts(answers: list[Answer]) -> list[list[int]]:
    return sorted(answer.tokens for answer in answers)


def _rate(answers: list[Answer], task: _Task) -> float:
    """Of the tokens after each answer's first, since speculation does nothing for a prompt."""
    seconds = sum(answer.arrivals[-1] - answer.arrivals[0] for answer in answers)
    return task.streams * sum(answer.output_tokens - 1 for answer in answers) / seconds


def _percent_proposed(answers: list[Answer]) -> float:
    accepted = sum(
        a.usage["completion_tokens_details"]["accepted_prediction_tokens"] for a in answers
    )
    return float(100 * accepted / sum(answer.output_tokens for answer in answers))
