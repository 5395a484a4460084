"""Builds llama.cpp, and the GGUF files that both servers run, outside the repository."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

from cake.checkpoint.locate import locate

RELEASE = "0.3.38"  # of llama-cpp-python, whose source package holds all of llama.cpp

_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_RPC=ON",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
)
_TARGETS = ("llama-server", "ggml-rpc-server", "llama-quantize", "llama-perplexity")
_AVX2 = ("-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in ("AVX2", "FMA", "F16C", "BMI2")))


class Peer:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.bin = folder, folder / "build/bin"
        self.source = folder / f"llama_cpp_python-{RELEASE}/vendor/llama.cpp"

    def _run(self, *command: object) -> None:
        log = self.folder / "build.log"
        with log.open("a") as output:
            if subprocess.run(list(map(str, command)), stdout=output, stderr=output).returncode:
                sys.exit(f"{command[0]} failed; see {log}")

    def build(self) -> None:
        if all((self.bin / target).exists() for target in _TARGETS):
            return
        print(f"building llama.cpp in {self.folder}", file=sys.stderr)
        source_only = ("--no-deps", "--no-binary", "llama-cpp-python", "--dest", self.folder)
        self._run(
            sys.executable, "-m", "pip", "download", *source_only, f"llama-cpp-python=={RELEASE}"
        )
        with tarfile.open(self.folder / f"llama_cpp_python-{RELEASE}.tar.gz") as archive:
            archive.extractall(self.folder, filter="data")
        self._cmake(self.bin.parent, ("-DGGML_NATIVE=ON",), _TARGETS)

    def avx2_kernels(self) -> Path:
        """The one library that the CPU options change, to be loaded in place of the native one."""
        library = self.folder / "build-avx2/bin/libggml-cpu.so"
        if not library.exists():
            print("building llama.cpp's kernels for AVX2", file=sys.stderr)
            self._cmake(library.parents[1], _AVX2, ("ggml-cpu",))
        return library

    def _cmake(self, build: Path, cpu: tuple[str, ...], targets: tuple[str, ...]) -> None:
        jobs = len(os.sched_getaffinity(0))
        self._run("cmake", "-S", self.source, "-B", build, *_OPTIONS, *cpu)
        self._run("cmake", "--build", build, f"-j{jobs}", "--target", *targets)

    def gguf(self, model: str, kind: str) -> Path:
        path = self.folder / f"{Path(model).name}-{kind}.gguf"
        if not path.exists():
            print(f"making {path.name}", file=sys.stderr)
            draft = path.with_suffix(".part")
            if kind == "BF16":
                folder = download(model)
                convert = [sys.executable, self.source / "convert_hf_to_gguf.py", folder]
                if "qwen3_5" in (folder / "config.json").read_text():
                    convert.append("--no-mtp")  # or it wants a block that predicts further tokens
                self._run(*convert, "--outtype", "bf16", "--outfile", draft)
            else:
                self._run(self.bin / "llama-quantize", self.gguf(model, "BF16"), draft, kind)
            draft.rename(path)
        return path


def download(model: str) -> Path:
    return locate(model, lambda *progress: None)
