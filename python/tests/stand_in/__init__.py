"""A stand-in for CUDA, on which the real PyTorch allocates with no GPU. See machine.h."""

import hashlib
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent
# The library answers to each of these names.
NAMES = ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1")


def torch_folder():
    """Where a CUDA build of PyTorch is installed, if one is."""
    spec = importlib.util.find_spec("torch")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    return folder if folder and (folder / "lib/libc10_cuda.so").exists() else None


def build(cache, compiler="c++"):
    """Compiles the library into a folder under `cache`, unless it is there, and returns that."""
    packages = torch_folder().parent
    # NVIDIA's wheels lack the headers under crt/, which Triton's has.
    includes = ["nvidia/cu13", "nvidia/cuda_runtime", "triton/backends/nvidia"]
    units = sorted(SOURCES.glob("*.cpp"))
    command = [compiler, "-std=c++17", "-shared", "-fPIC", "-Wall", f"-Wl,-soname,{NAMES[0]}"]
    command += [f"-isystem{packages / folder / 'include'}" for folder in includes]
    text = "".join(path.read_text() for path in [*units, SOURCES / "machine.h"])
    folder = Path(cache) / hashlib.sha256(f"{command}{text}".encode()).hexdigest()[:16]
    if not (folder / NAMES[0]).exists():
        folder.mkdir(parents=True, exist_ok=True)
        for name in NAMES[1:]:
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(NAMES[0])
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            library = Path(scratch) / NAMES[0]
            subprocess.run([*command, *units, "-ldl", "-o", library], check=True)
            library.replace(folder / NAMES[0])
    return folder


def environment(folder, devices=1, device_bytes=8 << 30):
    """The variables that put a process on the stand-in that was built in `folder`."""
    search_path = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    return {
        "LD_PRELOAD": str(folder / NAMES[0]),
        "LD_LIBRARY_PATH": os.pathsep.join(search_path),
        "STAND_IN_DEVICES": str(devices),
        "STAND_IN_BYTES": str(device_bytes),
    }
