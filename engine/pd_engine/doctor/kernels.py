"""Every tuned kernel against torch. A full run sweeps more shapes and dtypes, and times attention."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import fields, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pd_engine.doctor.check import REPORT_A_BUG, Check, CheckError, Context, guarded, ok, warning
from pd_engine.kernels import timing
from pd_engine.kernels.attention_options import AttentionOptions, CacheScales, Window
from pd_engine.kernels.cases import PADDING, AttentionShape, attention_case, random_attention_case
from pd_engine.kernels.comparison import ComparedKernels, disagreement
from pd_engine.kernels.expert_cases import AWKWARD_MIXTURES, Mixture, MixtureShape
from pd_engine.kernels.expert_options import Routing
from pd_engine.kernels.interface import KernelError, Kernels
from pd_engine.kernels.portable_sampling import TorchSampling
from pd_engine.kernels.quantized import Weight
from pd_engine.kernels.quantized_cases import SCHEMES, random_quantized
from pd_engine.kernels.select import tuned_kernels

_LLAMA_8B = AttentionShape(heads=32, kv_heads=8, head_size=128, block_size=16)
_SMALL = AttentionShape(heads=9, kv_heads=3, head_size=64, block_size=16)
_QWEN3_30B = MixtureShape(Routing(experts=128, chosen=8, normalized=True), range(32, 64), 2048, 768)
"""The second of four tensor ranks."""
_SMALL_MIXTURE = MixtureShape(Routing(experts=16, chosen=4, normalized=True), range(8), 256, 128)
_VARIANT_CONTEXT = 700
_SLOWER = "workers will serve right tokens with torch's kernels, but several times more slowly"
_FALLS_BACK = f"a worker's self-check falls back to torch on these shapes; {REPORT_A_BUG}"
_SLOW_ATTENTION = 1.25
"""Ours gathers from a paged cache and torch's does not, so it is only slow beyond this ratio."""


def checks(context: Context) -> Iterator[Check]:
    device = torch.device("cuda:0" if context.cuda else "cpu")
    try:
        serving = tuned_kernels(device, torch.bfloat16)
    except KernelError as error:
        if context.cuda:
            raise CheckError(str(error), f"mend that, or {_SLOWER}") from error
        yield warning("Tuned kernels", str(error), _SLOWER)
        return
    torch.manual_seed(0)
    sweep = _Sweep(serving, torch.bfloat16, device, context.full)
    yield from sweep.checks()
    if context.cuda:
        yield from guarded("Attention in a CUDA graph", sweep.graph)
        yield from guarded("Experts in a CUDA graph", sweep.experts_graph)
        yield from guarded("Quantized weights in a CUDA graph", sweep.quantized_graph)
    if context.full:
        yield from sweep.speed_checks()
        if context.cuda:
            yield from guarded("A cache of over two billion elements", sweep.far_blocks)
        for dtype in [torch.float32, *[torch.float16] * context.cuda]:
            yield from _Sweep(_untuned(device, dtype), dtype, device, wide=False).checks()


def _untuned(device: torch.device, dtype: torch.dtype) -> Kernels:
    """Tuning attention for each odd shape of a sweep would take minutes."""
    if device.type != "cuda":
        return tuned_kernels(device, dtype)
    from pd_engine.kernels.cuda import TritonKernels

    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    return TritonKernels(multiprocessors, autotune=False)


class _Sweep:
    def __init__(
        self, kernels: Kernels, dtype: torch.dtype, device: torch.device, wide: bool
    ) -> None:
        self._kernels, self._compared = kernels, ComparedKernels(kernels)
        self._dtype, self._device, self._wide = dtype, device, wide
        self._cuda = device.type == "cuda"
        self._shape = _LLAMA_8B if self._cuda else _SMALL
        self._random = functools.partial(torch.randn, dtype=dtype, device=device)

    def checks(self) -> Iterator[Check]:
        groups = {"Linear layers": self._linear, "Norms": self._norms, "Attention": self._attention}
        groups |= {"Experts": self._experts, "Quantized weights": self._quantized}
        groups["Windows, sinks and soft caps"] = self._windows
        groups |= {"Latent attention": self._latent, "An FP8 cache": self._fp8}
        # Sampling is in float32 for any model, and on a CPU it has no kernels of its own.
        if self._dtype == torch.bfloat16 and not isinstance(self._kernels, TorchSampling):
            groups["Sampling"] = self._sampling
        for group, run in groups.items():
            name = f"{group} in {str(self._dtype).removeprefix('torch.')}"
            yield from guarded(name, functools.partial(self._check, name, run))

    def graph(self) -> Check:
        """A graph is captured on nothing but padding, and must then serve a real batch."""
        sequences = [(2000, 1), (0, 1), (77, 1), PADDING, (900, 30)]
        case = attention_case(sequences, self._dtype, self._shape, self._device)
        expected = case.copy().run(self._kernels)
        names = [field.name for field in fields(case.batch) if field.type is Tensor]
        static = replace(case.batch, **{name: getattr(case.batch, name).clone() for name in names})
        static.slots.fill_(-1)
        static.lengths.zero_()
        out = torch.empty_like(expected)
        captured = replace(case, batch=static)
        replay = timing.recorder(self._device)(lambda: out.copy_(captured.run(self._kernels)))
        for name in names:
            getattr(static, name).copy_(getattr(case.batch, name))
        replay()
        return _agreement("Attention in a CUDA graph", out, expected)

    def experts_graph(self) -> Check:
        """A graph is captured with some experts chosen, and must then serve any others."""
        mixture = Mixture(_QWEN3_30B, self._dtype, self._device)
        x, packed = mixture.tokens(16).zero_(), mixture.pack(self._kernels)
        run, out = functools.partial(mixture.run, self._kernels, x, packed), torch.empty_like(x)
        replay = timing.recorder(self._device)(lambda: out.copy_(run()))
        x.normal_()
        replay()
        return _agreement("Experts in a CUDA graph", out, run())

    def quantized_graph(self) -> Check:
        name, x = "Quantized weights in a CUDA graph", self._random(16, 4096).zero_()
        weight = random_quantized(SCHEMES["AWQ"], 4096, 4096, device=self._device)
        run = functools.partial(self._kernels.linear, x, self._kernels.pack(weight))
        out = torch.empty_like(x)
        replay = timing.recorder(self._device)(lambda: out.copy_(run()))
        x.normal_()
        replay()
        return _agreement(name, out, run())

    def far_blocks(self) -> Check:
        """Offsets that overflow 32 bits would read and write other blocks."""
        case = attention_case([(100, 1), (20, 40)], self._dtype, self._shape, self._device)
        skipped = 2**31 // case.pool.stride(0) + 1
        pool = case.pool.new_zeros(skipped + len(case.pool), *case.pool.shape[1:])
        pool[skipped:] = case.pool
        slots = case.batch.slots + skipped * self._shape.block_size
        batch = replace(case.batch, slots=slots, block_tables=case.batch.block_tables + skipped)
        out = replace(case, pool=pool, batch=batch).run(self._kernels)
        return _agreement("A cache of over two billion elements", out, case.run(self._compared))

    def speed_checks(self) -> Iterator[Check]:
        batch, context, prompt = (256, 1024, 8192) if self._cuda else (16, 256, 512)
        for name, count, cached, new in [
            (f"Attention's speed, one decode at {8 * context:,}", 1, 8 * context - 1, 1),
            (f"Attention's speed, {batch} decodes at {context:,}", batch, context - 1, 1),
            (f"Attention's speed, a prefill of {prompt:,}", 1, 0, prompt),
        ]:
            yield from guarded(name, functools.partial(self._speed, name, count, cached, new))

    def _check(self, name: str, run: Callable[[], int]) -> Check:
        try:
            shapes = run()
        except KernelError as error:
            raise CheckError(str(error), _FALLS_BACK) from error
        return ok(name, f"{self._kernels.name} agrees with torch on all shapes ({shapes})")

    def _linear(self) -> int:
        shapes = [(1, 1536, 576), (33, 70, 45)]
        if self._wide:
            weight = (14_336, 4096) if self._cuda else (1536, 576)
            shapes += [(tokens, *weight) for tokens in (2, 7, 32, 256, 1000)]
        for tokens, outputs, inputs in shapes:
            x, (gate, up) = self._random(tokens, inputs), self._random(2, outputs, inputs)
            x, packed = x / inputs**0.5, self._compared.pack(up)
            self._compared.linear(x, packed)
            self._compared.linear(x, packed, self._random(outputs))
            self._compared.gated_linear(x, self._compared.pack_gated(gate, up))
            self._compared.gated_linear(x, self._compared.pack_gated(gate, up), gelu=True)
            self._vocabulary(up, x)
        return len(shapes)

    def _vocabulary(self, weight: Weight, x: Tensor) -> None:
        packed = self._compared.pack_vocabulary(weight)
        self._compared.logits(x, packed)
        self._compared.look_up(x.new_zeros(1, dtype=torch.int32), packed, x.dtype)

    def _norms(self) -> int:
        shapes = [(1, 4096), (50, 37), *[(300, 128), (7, 576), (3, 8192)] * self._wide]
        for tokens, width in shapes:
            x, residual = self._random(tokens, width), self._random(tokens, width)
            weight = self._random(width)
            self._compared.rms_norm(x, weight, 0.1)
            self._compared.add_rms_norm(x, residual, weight, 0.1)
            self._compared.add(x, residual)
            self._compared.rms_norm_heads(self._random(tokens, 5, width)[:, 1:4], weight, 0.1)
        return len(shapes)

    def _attention(self) -> int:
        """It covers `rotate` and `store` too."""
        dtype, device, long = self._dtype, self._device, 8000 if self._cuda else 600
        batches = [[(long, 1), (63, 1), (64, 1), PADDING, (0, 129), (long // 3, 200)]]
        if self._wide:
            batches += [[*[(100, 1)] * 40, (4 * long, 1)], [(long, 2)], [(0, long), (0, long // 4)]]
        for sequences in batches:
            attention_case(sequences, dtype, self._shape, device).run(self._compared)
        seeds, untuned = range(6 * self._wide), ComparedKernels(_untuned(device, dtype))
        for seed in seeds:
            random_attention_case(seed, dtype, device=device).run(untuned)
        return len(batches) + len(seeds)

    def _experts(self) -> int:
        """Each shape costs a GPU several compilations, so a quick run takes only one."""
        shapes = [_QWEN3_30B if self._cuda else _SMALL_MIXTURE]
        if self._wide:
            shapes += AWKWARD_MIXTURES.values()
        for shape in shapes:
            mixture = Mixture(shape, self._dtype, self._device)
            packed = mixture.pack(self._compared)
            for tokens in 1, 33, 300:
                mixture.run(self._compared, mixture.tokens(tokens), packed)
        return len(shapes)

    def _windows(self) -> int:
        sinks = torch.randn(self._shape.heads, device=self._device)
        query_scales = 1 + torch.rand(_VARIANT_CONTEXT, device=self._device)
        variants = [
            AttentionOptions(window=Window(131), sinks=sinks),
            AttentionOptions(window=Window(300, chunked=True), query_scales=query_scales),
            AttentionOptions(window=Window(37), soft_cap=2.0),
        ]
        for options in variants:
            self._variant(self._shape, options)
        return len(variants)

    def _latent(self) -> int:
        heads = 16 if self._cuda else 3
        self._variant(AttentionShape(heads, 1, 576, 16, value_size=512), AttentionOptions())
        for outputs, inputs, size in (512, 128, 192), (128, 512, 512):
            weight = self._compared.pack_heads(self._random(heads, outputs, inputs) / inputs**0.5)
            self._compared.linear_heads(self._random(33, heads, size), weight)
        return 3

    def _fp8(self) -> int:
        latent = AttentionShape(3, 1, 576, 16, value_size=512)
        shapes = [self._shape, *[latent] * self._wide]
        for shape in shapes:
            options = AttentionOptions(cache_scales=CacheScales(0.01, 0.01))
            self._variant(shape._replace(fp8=True), options)
        return len(shapes)

    def _variant(self, shape: AttentionShape, options: AttentionOptions) -> None:
        sequences = [(_VARIANT_CONTEXT - 1, 1), (63, 1), PADDING, (0, 45), (280, 40)]
        case = attention_case(sequences, self._dtype, shape, self._device, options)
        untuned = ComparedKernels(_untuned(self._device, self._dtype))
        replace(case, interleaved=True).run(untuned)

    def _quantized(self) -> int:
        """Each scheme costs a GPU several compilations, so a quick run takes only two."""
        names = list(SCHEMES) if self._wide else ["FP8 by block", "AWQ"]
        outputs, inputs = (4096, 8192) if self._cuda else (200, 640)
        columns = range(inputs // 2 - 64, inputs)  # as a rank's slice that cuts a group
        for scheme in map(SCHEMES.__getitem__, names):
            gate, up = (
                random_quantized(scheme, outputs, inputs, columns, self._device) for _ in range(2)
            )
            packed = self._compared.pack_gated(gate, up)
            for tokens in 1, 33, 300:
                self._compared.gated_linear(self._random(tokens, len(columns)), packed)
            self._vocabulary(up, self._random(2, len(columns)))
        for name in ["FP8 by block", "MXFP4", "GPTQ in activation order"] * self._wide:
            shape = replace(_SMALL_MIXTURE, scheme=SCHEMES[name])
            mixture = Mixture(shape, self._dtype, self._device)
            mixture.run(self._compared, mixture.tokens(33), mixture.pack(self._compared))
        return len(names) + 3 * self._wide

    def _sampling(self) -> int:
        sizes = [128_256, *[50, 151_936] * self._wide]
        top_k, top_p = [1, 40, 2**24, 2**24, 3000], [1, 1, 0.9, 0, 0.5]
        for size in sizes:
            logits = 3 * torch.randn(len(top_k), size, device=self._device)
            weights = (logits - logits.amax(1, keepdim=True)).exp()
            self._compared.cutoffs(weights, *torch.tensor([top_k, top_p], device=self._device))
            keys = np.random.default_rng(size).integers(2**63, size=(5, 3))
            self._compared.noise(keys, 2 * int(size**0.5), self._device)
        return len(sizes)

    def _speed(self, name: str, count: int, cached: int, new: int) -> Check:
        case = attention_case([(cached, new)] * count, self._dtype, self._shape, self._device)
        inputs = case.queries, case.filled_cache(), case.batch, case.scale
        ours = timing.seconds(lambda: self._kernels.attend(*inputs), self._device)
        theirs, backend = self._fastest_of_torch(count, cached + new, new)
        found = f"{1000 * ours:.3f} ms, {ours / theirs:.2f}× torch's fastest ({backend}, not paged)"
        figures = {"milliseconds": 1000 * ours, "torchMilliseconds": 1000 * theirs}
        if ours > _SLOW_ATTENTION * theirs:
            return warning(
                name, found, "tokens are right, but slower than they could be", **figures
            )
        return ok(name, found, **figures)

    def _fastest_of_torch(self, count: int, length: int, new: int) -> tuple[float, str]:
        heads, kv_heads, head_size, *_ = self._shape
        queries = self._random(count, heads, new, head_size)
        keys, values = self._random(2, count, kv_heads, length, head_size)
        attend = functools.partial(
            F.scaled_dot_product_attention,
            queries,
            keys,
            values,
            is_causal=new > 1,
            enable_gqa=True,
        )
        times = {}
        for backend in SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION:
            with sdpa_kernel(backend):
                try:
                    attend()
                except RuntimeError:  # This backend does not take this shape or this device.
                    continue
                times[backend.name.lower()] = timing.seconds(attend, self._device)
        return min((seconds, backend) for backend, seconds in times.items())


def _agreement(name: str, actual: Tensor, expected: Tensor) -> Check:
    if fault := disagreement(actual, expected):
        raise CheckError(fault, REPORT_A_BUG)
    return ok(name, "the results agree")
