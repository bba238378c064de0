"""Builds the native CPU kernels. All else about the package is in pyproject.toml.

The extension is optional: where it does not compile, the engine serves with its torch kernels.
"""

import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("engine/pd_engine/kernels/csrc")
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-DAVX512", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512bf16"]
VARIANTS = {
    "avx512_bfloat16": [*AVX512, "-DBFLOAT16"],
    "avx512_float32": AVX512,
    "avx2_bfloat16": [*AVX2, "-DBFLOAT16"],
    "avx2_float32": AVX2,
}


class BuildVariants(build_ext):
    """Only kernels.c gets an instruction set's flags, so that the module loads on any x86-64."""

    def build_extension(self, extension: Extension) -> None:
        extension.extra_objects = [
            self.compiler.compile(
                [str(SOURCE / "kernels.c")],
                output_dir=str(Path(self.build_temp, name)),
                extra_postargs=[*FLAGS, *flags, f"-DVARIANT={name}"],
            )[0]
            for name, flags in VARIANTS.items()
        ]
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
    ext_modules=[native] if (platform.system(), platform.machine()) == ("Linux", "x86_64") else [],
    cmdclass={"build_ext": BuildVariants},
)
