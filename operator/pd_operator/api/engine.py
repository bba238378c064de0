"""The part of the spec that says which engine computes, and what vLLM cannot be asked for."""

import re
from operator import attrgetter
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator
from pydantic.alias_generators import to_snake

from pd_operator.api.names import ROLES
from pd_operator.api.schema import Rule, RuleError, Section

_OWN_NAMES = """
host port uds config api-key root-path ssl-keyfile ssl-certfile headless enable-scale-out
model revision dtype quantization max-model-len hf-overrides served-model-name generation-config
tokenizer skip-tokenizer-init chat-template default-chat-template-kwargs max-logprobs
reasoning-parser tool-call-parser enable-auto-tool-choice structured-outputs-config
tensor-parallel-size pipeline-parallel-size data-parallel-size nnodes node-rank master-addr master-port
max-num-seqs max-num-batched-tokens num-gpu-blocks-override block-size kv-cache-dtype
enable-prefix-caching no-enable-prefix-caching kv-transfer-config disable-log-stats
"""
"""The flags that the operator sets, that the adapter relies on, or whose job is the coordinator's."""
_OWN_FLAGS = "".join(f" --{name}" for name in _OWN_NAMES.split())
"""vLLM takes any beginning of a flag for the flag, so whatever this text contains is refused."""
_LONG_FLAG, _OWN_SHORT_FLAG = "^--[a-z_-]*", "^-(tp|pp|dp|n|r)([=. ]|$)"


class Engine(Section):
    name: Literal["Native", "Vllm"] = "Native"
    """The engine that computes: pdcluster's own, or [stock vLLM](vllm.md). Changing it is an ordinary
    rollout."""
    image: Annotated[str, Field(pattern=r"^[^ \t\r\n]+$", max_length=1024)] | None = None
    """vLLM's image. If it is unset, it is the vLLM project's own, at the version that is tested. A
    local fleet runs the `vllm` on its `PATH`. Only `Vllm` uses it."""
    args: list[Annotated[str, Field(max_length=2048, pattern=r"^[^\x00]*$")]] = Field(
        default=[], max_length=64
    )
    """More arguments for `vllm serve`. A flag that follows from the spec is refused. Only `Vllm` uses
    them."""

    rules = (
        Rule(
            f"!has(self.args) || self.args.all(a, a.startsWith('--') ? "
            f"!'{_OWN_FLAGS}'.contains(' ' + a.find('{_LONG_FLAG}').replace('_', '-')) : "
            f"!a.matches('{_OWN_SHORT_FLAG}'))",
            "args",
            "has a flag that the operator sets or relies on; use the spec's own field for it",
        ),
    )

    @model_validator(mode="after")
    def _leaves_the_operators_flags_alone(self) -> Self:
        for argument in self.args:
            flag = re.match(_LONG_FLAG, argument) or re.match(_OWN_SHORT_FLAG, argument)
            if flag and (flag[0][1] != "-" or f" {flag[0]}".replace("_", "-") in _OWN_FLAGS):
                reason = "is set by the operator, or relied on; use the spec's own field for it"
                raise RuleError("args", f"{flag[0].rstrip('=. ')} {reason}")
        return self

    def in_effect(self) -> Self:
        return self if self.name == "Vllm" else type(self)()


class _Limit(NamedTuple):
    field: str
    allowed: tuple[str | int | bool, ...]
    """The field may also be unset."""
    advice: str

    @property
    def rule(self) -> Rule:
        section = self.field.partition(".")[0]
        values = ", ".join(str(v).lower() if isinstance(v, bool) else repr(v) for v in self.allowed)
        unset = f"!has(self.{section}) || !has(self.{self.field})"
        message = f"cannot be honoured when engine.name is Vllm; {self.advice}"
        return Rule(
            f"{_NOT_VLLM} || {unset} || self.{self.field} in [{values}]", self.field, message
        )

    def holds(self, spec: Section) -> bool:
        return attrgetter(".".join(map(to_snake, self.field.split("."))))(spec) in (
            None,
            *self.allowed,
        )


_NOT_VLLM = "!has(self.engine) || self.engine.name != 'Vllm'"
_LIMITS = (
    _Limit("model.quantize", ("Fp8",), "use Fp8, or a checkpoint that is already quantized"),
    _Limit("kvCache.transport", ("Auto", "Nixl"), "it transfers only over NIXL"),
    _Limit("kvCache.requireRdma", (False,), "set UCX_TLS in its container instead"),
    _Limit("kvCache.verifyChecksums", (False,), "it has no checksums"),
    _Limit("speculation.method", ("None",), "give it --speculative-config in engine.args"),
    *(_Limit(f"{role}.hostCacheTokens", (0,), "leave it at 0") for role in ROLES),
    *(
        _Limit(f"{role}.pipelineParallel", (1,), "its NixlConnector reads from one stage")
        for role in ROLES
    ),
)
_P, _D = "self.prefill.tensorParallel", "self.decode.tensorParallel"
_DIVIDES = Rule(
    f"{_NOT_VLLM} || {_P} < 1 || {_D} < 1 || {_P} % {_D} == 0 || {_D} % {_P} == 0",
    "decode.tensorParallel",
    "must divide that of prefill, or be a multiple of it, when engine.name is Vllm",
)
VLLM_RULES = (*(limit.rule for limit in _LIMITS), _DIVIDES)
"""They are rules of the whole spec."""


def check_for_vllm(spec: Section, tensor_sizes: tuple[int, int]) -> None:
    for limit in _LIMITS:
        if not limit.holds(spec):
            raise RuleError(limit.field, limit.rule.message)
    if max(tensor_sizes) % min(tensor_sizes):
        raise RuleError(_DIVIDES.field, _DIVIDES.message)
