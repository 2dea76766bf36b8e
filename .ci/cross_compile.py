"""Compile the core for other platforms with Zig's Clang. Nothing is linked or run.

This machine's Python headers stand in for each platform's own.
"""

import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import nanobind

TARGETS = "aarch64-macos", "aarch64-linux-gnu", "x86_64-windows-gnu"
SOURCES = sorted((Path(__file__).parents[1] / "jaxreg/_native/src").glob("*.cpp"))


def assembly(target: str, source: Path, optimization: str) -> str:
    headers = nanobind.include_dir(), sysconfig.get_path("include")
    command = [sys.executable, "-m", "ziglang", "c++", "-target", target, "-std=c++20"]
    command += [
        optimization,
        "-g0",
        "-Qunused-arguments",
        "-fno-sanitize=all",
        "-fno-math-errno",
        "-fno-trapping-math",
    ]
    command += ["-DJAXREG_MODULE=_baseline", *(f"-isystem{folder}" for folder in headers)]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "core.s")
        subprocess.run([*command, "-S", "-o", str(output), str(source)], check=True)
        return output.read_text()


def main() -> None:
    for target in TARGETS:
        for source in SOURCES:
            assembly(target, source, "-O0")
        print(f"{target}: {len(SOURCES)} files compile")
    losses = next(source for source in SOURCES if source.name == "losses.cpp")
    vectors = re.findall(r"\bfml[as]\s+v\d+\.2d", assembly("aarch64-linux-gnu", losses, "-O2"))
    print(f"arm64: the losses have {len(vectors)} vector multiply-adds")
    assert len(vectors) > 50, "arm64 did not get vector code"


if __name__ == "__main__":
    main()
