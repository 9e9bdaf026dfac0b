"""What a manifest says of the machine, the software and the user's repository."""

import importlib.metadata
import platform
import subprocess

import onnxruntime
import pytest
import torch

from pipeline.dag import hardware
from pipeline.report.store import environment


def git(*arguments):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.run(
        ["git", *identity, *arguments], check=True, capture_output=True, text=True
    ).stdout.strip()


def test_the_commit_and_whether_tracked_files_differ_from_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert environment.git_state() is None
    git("init")
    assert environment.git_state() is None  # no commit yet
    (tmp_path / "net.py").write_text("a")
    git("add", "net.py")
    git("commit", "-m", "Add a net")
    (tmp_path / "untracked").touch()
    commit = git("log", "--format=%H")

    assert environment.git_state() == {"commit": commit, "dirty": False}
    (tmp_path / "net.py").write_text("bb")
    assert environment.git_state() == {"commit": commit, "dirty": True}
    monkeypatch.setenv("PATH", str(tmp_path))
    assert environment.git_state() is None


def test_packages_are_listed_under_the_names_that_installed_them(monkeypatch):
    def version(name):
        if name not in ("torch", "onnxruntime-gpu"):
            raise importlib.metadata.PackageNotFoundError(name)
        return "1.0"

    monkeypatch.setattr(importlib.metadata, "version", version)

    packages = environment.environment()["packages"]

    assert [packages[name] for name in ("torch", "onnxruntime", "onnxruntime-gpu")] == [
        "1.0",
        None,
        "1.0",
    ]
    assert "timm" not in packages


@pytest.mark.parametrize(
    ("system", "cpuinfo", "name"),
    [
        ("Linux", "model name\t: Big\nflags\t: avx2\n\nmodel name\t: Little\n", "Big"),
        (
            "Linux",
            "CPU implementer\t: 0x41\nCPU part\t: 0xd40\n",
            "arm (implementer 0x41, part 0xd40)",
        ),
        ("Darwin", "", "Apple M2"),
    ],
)
def test_the_processors_name(system, cpuinfo, name, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(cpuinfo)
    monkeypatch.setattr(environment, "_CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(environment, "tool_output", lambda *command: "Apple M2")
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: "arm")

    assert environment.processor_name() == name


@pytest.mark.parametrize(
    ("capabilities", "flags"),
    [
        ({"avx2": True, "avx_vnni": False, "amx_int8": True, "aes": True}, ["avx2", "amx_int8"]),
        ({"architecture": "arm64", "neon": True, "dot": True, "i8mm": False}, ["neon", "dot"]),
        ({}, None),
    ],
)
def test_the_flags_that_matter_to_kernels(capabilities, flags, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)

    assert hardware.runtime_facts(1)["processor_flags"] == flags


def test_gpus_are_listed_without_starting_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was started"))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(hardware, "tool_output", lambda *command: "H100, 580.1\nL4, 580.1")

    facts = hardware.runtime_facts(3)

    assert (facts["threads"], facts["devices"][:3]) == (3, ["cpu", "cuda:0", "cuda:1"])
    assert facts["gpus"] == [{"name": "H100", "driver": "580.1"}, {"name": "L4", "driver": "580.1"}]
    assert facts["onnxruntime_providers"] == onnxruntime.get_available_providers()
