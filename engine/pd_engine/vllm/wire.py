"""What is said to vLLM, and what it answers. All that depends on its version is in this file."""

from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.sampling import Logprobs, Sample, Sampling, SequenceData

VERSION = "0.32"
"""The one that is tested. The routes that take token ids change between releases."""
GENERATE, COMPLETIONS = "/inference/v1/generate", "/v1/completions"

Body = dict[str, Any]


def refusal(sampling: Sampling) -> Failure | None:
    if sampling.prompt_logprobs is not None:
        message = (
            "the prompt's logprobs are not available from vLLM workers, whose streams lack them"
        )
        return Failure(Code.INVALID_REQUEST, message, "echo")
    if sampling.temperature > 2:
        message = "temperature must be at most 2 on vLLM workers"
        return Failure(Code.INVALID_REQUEST, message, "temperature")
    return None


def replayed(data: SequenceData) -> list[int]:
    """The tokens that vLLM must generate again before it can resume.

    It applies a grammar and two of the penalties only to tokens that it generated itself.
    """
    sampling = data.sampling
    stateful = sampling.grammar or sampling.presence_penalty or sampling.frequency_penalty
    return data.generated if stateful else []


def prefill(number: int, data: SequenceData, epoch: int) -> Body:
    """Its one token is dropped, since the decode worker has to sample that position again."""
    return _common(number, data, epoch) | {
        "sampling_params": {"max_tokens": 1, "temperature": 0, "detokenize": False},
        "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
    }


def generation(number: int, data: SequenceData, epoch: int, ticket: bytes | None) -> Body:
    sampling, done = data.sampling, len(data.generated) - len(replayed(data))
    parameters: Body = {
        "max_tokens": sampling.max_tokens - done,
        "min_tokens": max(0, sampling.min_tokens - done),
        "stop_token_ids": sampling.stop_tokens,
        "ignore_eos": True,  # The stop tokens have it, if it is to stop there.
        "detokenize": False,
        "logit_bias": dict(sampling.logit_bias) or None,
    }
    for name in "temperature", "top_k", "top_p", "min_p":
        parameters[name] = getattr(sampling, name)
    if sampling.logprobs is not None:  # The sampled token takes one place, whatever its rank.
        parameters["logprobs"] = sampling.logprobs + 1
    for name in "presence", "frequency", "repetition":
        parameters[f"{name}_penalty"] = getattr(sampling, f"{name}_penalty")
    if sampling.temperature:
        key = repr((sampling.seed, sampling.choice, done)).encode()
        parameters["seed"] = int.from_bytes(sha256(key).digest()[:7])
    if sampling.grammar:
        parameters["structured_outputs"] = {"grammar": sampling.grammar}
    body = _common(number, data, epoch) | {"sampling_params": parameters, "stream": True}
    return body | {"kv_transfer_params": msgspec.Raw(ticket)} if ticket else body


def canary(number: int) -> Body:
    """The least work that only a running engine can do."""
    return generation(number, SequenceData([0], [], Sampling(max_tokens=1)), 0, None)


def warm_up() -> Body:
    """vLLM compiles its logprobs at their first use, which can take longer than an export's lease."""
    sampling = Sampling(max_tokens=1, temperature=1, logprobs=1)
    return generation(0, SequenceData([0], [], sampling), 0, None)


def release(ticket: bytes) -> Body:
    """vLLM has no call for this, but it frees the export of a completion that it refuses."""
    return {"model": "release", "prompt": [0], "kv_transfer_params": msgspec.Raw(ticket)}


def _common(number: int, data: SequenceData, epoch: int) -> Body:
    tokens = data.prompt if replayed(data) else data.prompt + data.generated
    salt = sha256(f"{epoch}/{data.cache_salt}".encode(errors="surrogatepass")).hexdigest()
    return {"request_id": str(number), "token_ids": tokens, "cache_salt": salt}


class _Candidate(Struct):
    token_id: int
    logprob: float
    rank: int | None = None


class _Position(_Candidate):
    top_logprobs: list[_Candidate] = []


class _Positions(Struct):
    content: list[_Position] | None = None


class _Choice(Struct):
    token_ids: list[int] | None = None
    logprobs: _Positions | None = None


class Error(Struct):
    message: str = ""
    code: int = 500
    param: str | None = None


class Answer(Struct):
    """A whole answer, an error, or one event of a stream."""

    choices: list[_Choice] = []
    kv_transfer_params: Body | None = None
    error: Error | None = None

    @property
    def ticket(self) -> bytes | None:
        return msgspec.json.encode(self.kv_transfer_params) if self.kv_transfer_params else None

    def samples(self, top: int | None) -> list[Sample]:
        tokens = [token for choice in self.choices for token in choice.token_ids or ()]
        if top is None or not tokens:
            return list(map(Sample, tokens))
        positions = (self.choices[0].logprobs or _Positions()).content or []
        return [
            Sample(token, Logprobs(position.logprob, _likeliest(position, top)))
            for token, position in zip(tokens, positions, strict=True)
        ]


def _likeliest(position: _Position, top: int) -> list[tuple[int, float]]:
    candidates = sorted(position.top_logprobs, key=lambda candidate: -candidate.logprob)
    return [(candidate.token_id, candidate.logprob) for candidate in candidates[:top]]


decode_answer = msgspec.json.Decoder(Answer).decode


class Metrics:
    def __init__(self, text: str) -> None:
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        values = {sample.name: sample.value for sample in samples}
        self.cache = next((s.labels for s in samples if s.name == "vllm:cache_config_info"), {})
        self.preemptions = int(values.get("vllm:num_preemptions_total", 0))
        self.cache_usage = values.get("vllm:kv_cache_usage_perc", 0)
        self.progress = values.get("vllm:iteration_tokens_total_count"), self.cache_usage
        """It changes with the steps of a long prompt, of which no answer shows anything."""

    def cache_size(self) -> tuple[int, int]:
        """The size of a block, and how many a sequence can have. vLLM keeps one for itself.

        Where a model has several kinds of layer, each kind takes blocks of its own for a token.
        """
        size, tokens = int(self.cache["block_size"]), int(self.cache["kv_cache_size_tokens"])
        return size, min(int(self.cache["num_gpu_blocks"]) - 1, tokens // size)
