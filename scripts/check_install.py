"""Installs quantscope as a user would, with no extras, and uses it far from the checkout.

One new environment gets the wheel, and another the last commit, through a git URL.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
USERS_FOLDER = ROOT / "scripts" / "users_folder"
WITHOUT_LINUX = ROOT / "tests" / "install" / "without_linux"

# The checkout must not be found. Installs skip compiling, so the first import has to keep its work.
_UNSET = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")

MINE = ("--config-dir", "configs", "+experiment=mine")
OWN_FILES = ("--config-dir", "configs", "+experiment=own_files")
NEEDS_EXTRA = {
    "timm": ("+experiment=check", "model=timm", "model.name=resnet18"),
    "transformers": ("+experiment=check", "model=distilbert", "data=sentences"),
    "detection": (
        *OWN_FILES,
        "stages.float.factory=my_net.Boxes",
        "stages.samples.path=photo.png",
        "+stages.samples.label=.",
        "+stages.samples.preprocess={size:8}",
    ),
    "speech": (
        *OWN_FILES,
        "stages.float.factory=my_net.Net",
        "stages.samples.path=clip.wav",
        "+stages.samples.preprocess={sampling_rate:16000}",
    ),
    "tensorboard": ("+experiment=ptq_vs_float", "++stages.weights.tensorboard=true"),
    "joblib": ("-m", "+experiment=check", "hydra/launcher=joblib"),
    "submitit": ("-m", "+experiment=check", "hydra/launcher=submitit_local"),
    "memray": ("+experiment=check", "profiler.kind=memray"),
}


def require(holds: object, fault: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {fault}")


class Environment:
    """A new virtual environment, which is never activated, and a folder to work in."""

    def __init__(self, folder: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        self.scripts = folder / "venv" / ("Scripts" if sys.platform == "win32" else "bin")
        self.work = Path(shutil.copytree(USERS_FOLDER, folder / "work"))

    def run(self, *command: str, expect: int = 0, **variables: str) -> str:
        print(f"  {shlex.join(command)}", flush=True)
        inherited = {name: value for name, value in os.environ.items() if name not in _UNSET}
        done = subprocess.run(
            [self.scripts / command[0], *command[1:]],
            cwd=self.work,
            env=inherited | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            check=False,
        )
        require(done.returncode == expect, f"exit status {done.returncode}\n{done.stdout}")
        return done.stdout

    def pip(self, *arguments: str) -> str:
        return self.run("python", "-m", "pip", *arguments)

    def stages(self, report: str) -> Mapping[str, Any]:
        """Of a report in which all went well. An optional stage may fail and leave the status 0."""
        folder = self.work / "outputs" / report
        stages = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))["stages"]
        unwell = {name: it for name, it in stages.items() if it["status"] not in ("ok", "cached")}
        require(stages and not unwell, f"in {report}: {unwell}")
        require((folder / "index.html").is_file(), f"{report} has no page")
        return stages


def build_wheel(folder: Path) -> Path:
    """`build` makes the sdist and a wheel from it, which must equal the checkout's own."""
    tools = Environment(folder)
    tools.pip("install", "build")
    tools.run("python", "-m", "build", "--outdir", "of_sdist", str(ROOT))
    tools.run("python", "-m", "build", "--wheel", "--outdir", "direct", str(ROOT))
    of_sdist, direct = (next(tools.work.glob(f"{name}/*.whl")) for name in ("of_sdist", "direct"))
    require(_contents(of_sdist) == _contents(direct), "the sdist builds another wheel")
    return of_sdist


def _contents(wheel: Path) -> dict[str, int]:
    with zipfile.ZipFile(wheel) as archive:
        return {item.filename: item.CRC for item in archive.infolist()}


def check_files(environment: Environment) -> None:
    listed = environment.pip("show", "--files", "quantscope").partition("Files:")[2].split()
    tops = {Path(file).parts[0] for file in listed}
    strays = {
        top for top in tops - {"pipeline", "quantscope", ".."} if not top.endswith(".dist-info")
    }
    require("pipeline" in tops and not strays, f"site-packages got {sorted(tops)}")


def check_missing_extras(environment: Environment) -> None:
    for extra, arguments in NEEDS_EXTRA.items():
        said = environment.run("quantscope", *arguments, expect=1)
        is_named = f"quantscope[{extra}]" in said and "-m pip install" in said
        require(is_named and "Traceback" not in said, f"without {extra}, it says:\n{said}")


def check_experiments(environment: Environment) -> None:
    environment.run("quantscope", "+experiment=qat_vs_float")
    environment.stages("qat_vs_float/v0001")
    environment.run("quantscope", *MINE)
    environment.stages("mine/v0001")
    environment.run("python", "-m", "pipeline", *MINE)
    reused = environment.stages("mine/v0002")["onnx"]["status"] == "cached"
    require(reused, "the two commands do not share the cache")
    listing = environment.run("quantscope", "report", "list")
    require("qat_vs_float" in listing and "mine" in listing, f"the listing is:\n{listing}")


def check_without_linux(environment: Environment) -> None:
    sweep = ("-m", *MINE, "cache=false", "profiler.kind=cpu_memory", "+profiler.children=true")
    environment.run("quantscope", *sweep, PYTHONPATH=str(WITHOUT_LINUX))
    timing = environment.stages("mine/v0003/jobs/0")["timing"]
    require("sampled" in timing["memory_reason"], "/proc was not hidden")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pins", nargs="*", metavar="REQUIREMENT", help="such as torch==2.11.0")
    pins = parser.parse_args(arguments).pins
    with tempfile.TemporaryDirectory(prefix="check-install-") as temporary:
        print("The sdist and the wheel")
        wheel = build_wheel(Path(temporary, "build"))
        for name, source in (("wheel", str(wheel)), ("git", f"git+{ROOT.as_uri()}")):
            print(f"From {name}")
            environment = Environment(Path(temporary, name))
            environment.pip("install", "--no-compile", source, *pins)
            check_files(environment)
            environment.run("python", "my_net.py")
            check_missing_extras(environment)
            check_experiments(environment)
            if name == "wheel" and sys.platform == "linux":
                check_without_linux(environment)
            shutil.rmtree(Path(temporary, name))  # torch with CUDA takes gigabytes
    print("Both installs work.")


if __name__ == "__main__":
    main()
