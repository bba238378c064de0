"""Builds the native CPU kernels. All else about the package is in pyproject.toml.

The extension is optional: where it does not compile, the engine serves with its torch kernels.
"""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("engine/pd_engine/kernels/csrc")
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]
AVX2 = ["-DAVX2", "-mavx2", "-mfma"]
AVX512 = ["-DAVX512", "-mavx2", "-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
AVX512_VNNI = [*AVX512, "-DVNNI", "-mavx512vnni"]
NEON = ["-DNEON", "-march=armv8.2-a+dotprod"]
VARIANTS = {
    "x86_64": {
        "avx512_bf16_bfloat16": [*AVX512_VNNI, "-DDOT_BFLOAT16", "-mavx512bf16", "-DBFLOAT16"],
        "avx512_vnni_bfloat16": [*AVX512_VNNI, "-DBFLOAT16"],
        "avx512_bfloat16": [*AVX512, "-DBFLOAT16"],
        "avx512_float32": AVX512,
        "avx2_vnni_bfloat16": [*AVX2, "-DVNNI", "-mavxvnni", "-DBFLOAT16"],
        "avx2_bfloat16": [*AVX2, "-DBFLOAT16"],
        "avx2_float32": AVX2,
    },
    "aarch64": {"neon_bfloat16": [*NEON, "-DBFLOAT16"], "neon_float32": NEON},
}.get(platform.machine(), {})
"""The builds of kernels.c, as csrc/instruction_sets.h names them."""


class BuildVariants(build_ext):
    """Only kernels.c gets an instruction set's flags, so that the module loads on any CPU."""

    def build_extension(self, extension: Extension) -> None:
        def build(name: str) -> str:
            return self.compiler.compile(
                [str(SOURCE / "kernels.c")],
                output_dir=str(Path(self.build_temp, name)),
                extra_postargs=[*FLAGS, *VARIANTS[name], f"-DVARIANT={name}"],
            )[0]

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as compilers:
            extension.extra_objects = list(compilers.map(build, VARIANTS))
        super().build_extension(extension)


native = Extension(
    "pd_engine.kernels._native",
    sources=[str(SOURCE / name) for name in ("module.c", "calls.c", "pool.c")],
    depends=[str(path) for path in sorted(SOURCE.iterdir())],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    extra_compile_args=[*FLAGS, "-pthread"],
    extra_link_args=["-pthread"],
    optional=True,
)

setup(
    ext_modules=[native] if platform.system() == "Linux" and VARIANTS else [],
    cmdclass={"build_ext": BuildVariants},
)
