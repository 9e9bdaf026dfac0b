"""The examples of docs/profilers.md."""

import re

import pytest
import yaml

from pipeline.dag.profiler_choice import choose_profiler
from tests.manual.pages import example, page


def run(number, tmp_path, monkeypatch):
    script, names = tmp_path / "example.py", {}
    script.write_text(re.findall(r"```python\n(.*?)```", page("profilers"), re.DOTALL)[number])
    monkeypatch.chdir(tmp_path)
    exec(compile(script.read_text(), script, "exec"), names)
    return names


def test_the_loop_has_ten_steps_less_two_of_warm_up(tmp_path, monkeypatch):
    rows = run(0, tmp_path, monkeypatch)["rows"]

    assert {row["action"]: row["count"] for row in rows} == dict.fromkeys(
        ["fetch", "step", "Net.forward", "loss", "backward"], 8
    )


def test_the_leak_and_the_config(tmp_path, monkeypatch):
    pytest.importorskip("memray")

    leak = run(1, tmp_path, monkeypatch)["leak"]

    assert leak["source"].endswith("example.py:8") and leak["leaked_bytes"] // 10**4 == 300
    assert (tmp_path / "profiles/memray.bin").is_file()
    assert choose_profiler(yaml.safe_load(example("profilers", "yaml"))["profiler"]).native
