"""Builds the C++ core, and MIRACL Core with it where cargo is found.

PCMM_MIRACL=1 requires MIRACL and PCMM_MIRACL=0 leaves it out. PCMM_WERROR=1 makes warnings errors.
PCMM_BUILD_JOBS sets how many files are compiled at once.
"""

import os
import runpy
import shutil
import struct
import subprocess
import sys
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext, has_flag
from setuptools import setup

if struct.calcsize("P") < 8:
    sys.exit(
        "pcmm_torch needs a 64-bit system and a 64-bit Python; this one is 32-bit. "
        "On a Raspberry Pi, install the 64-bit Raspberry Pi OS or Ubuntu."
    )

CSRC = Path("csrc")
MIRACL = CSRC / "miracl"
COMPILER_MEMORY = 800 * 2**20  # the most that one compiler needs, with room to spare
# Without these GCC copies a vector in 16-byte pieces, and the next load of the whole stalls, which
# halves the speed of avx2. They switch no instruction set on.
WHOLE_VECTOR_COPIES = ["-mmove-max=512", "-mstore-max=512"]


def build_jobs() -> int:
    """As many compilers as there are cores, or as fit in memory: one on a 1 GB Pi."""
    machine = runpy.run_path("pcmm_torch/_io/machine.py")  # the package cannot be imported yet
    return max(1, min(machine["cores"](), machine["memory_bytes"]() // COMPILER_MEMORY))


def build_miracl(folder: Path) -> Path | None:
    """The static library, or None where it is not wanted or cannot be built."""
    setting = os.environ.get("PCMM_MIRACL", "")
    if setting not in ("", "0", "1"):
        sys.exit(f"PCMM_MIRACL must be 0 or 1, not {setting!r}")
    if setting == "0":
        return None
    command = ["cargo", "build", "--release", "--locked", "--target-dir", str(folder.resolve())]
    if shutil.which("cargo") is None:
        fault = "cargo is not installed"
    elif subprocess.run(command, cwd=MIRACL, check=False).returncode != 0:
        fault = "cargo could not build it"
    else:
        return folder / "release" / "libpcmm_miracl.a"
    if setting == "1":
        sys.exit(f"PCMM_MIRACL=1 requires the miracl backend, but {fault}")
    print(f"Leaving out the optional miracl backend: {fault}")
    return None


class BuildWithMiracl(build_ext):
    def build_extension(self, extension: Pybind11Extension) -> None:
        if library := build_miracl(Path(self.build_temp) / "miracl"):
            extension.sources.append(str(MIRACL / "backend.cpp"))
            extension.extra_objects.append(str(library))
            extension.define_macros.append(("PCMM_MIRACL", None))
        if all(has_flag(self.compiler, flag) for flag in WHOLE_VECTOR_COPIES):
            extension.extra_compile_args += WHOLE_VECTOR_COPIES
        self.force = True  # the list of sources may have changed, which timestamps do not show
        super().build_extension(extension)


# There is no -march: the library runs on the baseline CPU, and each vector backend switches its
# own instruction set on. Python's own flags ask for -fwrapv, which nothing here needs.
compile_flags = ["-O3", "-g0", "-fno-wrapv", "-pthread", "-Wall", "-Wextra"]
if os.environ.get("PCMM_WERROR") == "1":
    compile_flags.append("-Werror")
link_flags = ["-pthread"]
if sys.platform == "linux":
    link_flags += ["-Wl,--gc-sections", "-Wl,--exclude-libs,ALL", "-Wl,--strip-debug"]

ParallelCompile("PCMM_BUILD_JOBS", default=build_jobs()).install()
setup(
    cmdclass={"build_ext": BuildWithMiracl},
    ext_modules=[
        Pybind11Extension(
            "pcmm_torch._native",
            sorted(str(path) for path in CSRC.glob("*/*.cpp") if path.parent != MIRACL),
            include_dirs=[str(CSRC)],
            cxx_std=20,
            extra_compile_args=compile_flags,
            extra_link_args=link_flags,
        )
    ],
)
