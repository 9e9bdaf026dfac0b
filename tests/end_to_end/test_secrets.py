"""Every byte that a run leaves or prints is searched for the secrets that it was given."""

import json

import pytest
import yaml

from pipeline.report.__main__ import main as report_tool
from pipeline.report.writing.writer import RunWriter
from tests.end_to_end.forked_runs import run_to_the_end

SECRETS = {
    "variable": "hf_Zq81LmXw27",
    "file": "sk-live-55aa66bb",
    "override": "tr0ub4dor-3",
    "url": "pw9182kdk",
    "unnamed": "hf_NeverInTheConfig1",
}
MY_HUB = """
import os, torch

class Net(torch.nn.Linear):
    def __init__(self, how, **login):
        super().__init__(4, 2)
        self.told = f"{login} {os.environ['HF_TOKEN']}"
        print("printed", self.told)
        os.write(2, f"native {self.told}\\n".encode())
        if how == "raises":
            raise PermissionError(f"401 for {self.told}")
        if how == "dies":
            os._exit(7)

def samples():
    return [(torch.ones(4, 4), torch.arange(4) % 2)]
"""
EXPERIMENT = f"""
junit: outputs/junit.xml
model:
  factory:
    _target_: my_hub.Net
    how: works
    token: ${{oc.env:MY_TOKEN}}
    api_key: {SECRETS["file"]}
    url: https://me:{SECRETS["url"]}@store.test/net
stages:
  samples: {{kind: load_data, factory: my_hub.samples, label: 1}}
  net: {{kind: load_model}}
  float: {{kind: train, model: net, data: samples, epochs: 1}}
"""
COMMAND = "--config-dir", "mine", "+experiment=hub", "model=custom"
COMMAND += (f"+model.factory.password={SECRETS['override']}",)


def leaks(root, printed, but=()):
    files = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    return [
        (where, kind)
        for where, content in (files | {"screen": printed.encode()}).items()
        for kind, secret in SECRETS.items()
        if secret.encode() in content and where not in but
    ]


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "my_hub.py").write_text(MY_HUB)
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/hub.yaml").write_text(EXPERIMENT)
    monkeypatch.setenv("MY_TOKEN", SECRETS["variable"])
    monkeypatch.setenv("HF_TOKEN", SECRETS["unnamed"])

    def command(*arguments):
        done = run_to_the_end(tmp_path, [*COMMAND, *arguments])
        return done.returncode, done.stdout + done.stderr

    return command


def test_a_sweep_whose_jobs_work_and_raise(run, tmp_path):
    status, printed = run("-m", "model.factory.how=works,raises", "hydra/launcher=submitit_local")

    assert (status, leaks(tmp_path / "outputs", printed)) == (1, [])
    assert "401 for {'token': '${oc.env:MY_TOKEN}', 'api_key': '***'" in printed
    assert len(list(tmp_path.glob("outputs/.cache/*.entry"))) == 1
    log = (tmp_path / "outputs/hub/v0001/jobs/1/run.log").read_text()
    assert all(words in log for words in ("printed {", "native {", "Traceback"))


def test_a_run_that_dies(run, tmp_path):
    status, printed = run("model.factory.how=dies")

    assert (status, leaks(tmp_path / "outputs", printed)) == (7, [])
    assert "native {" in (tmp_path / "outputs/hub/v0001/run.log").read_text()


def test_a_stored_report_that_holds_secrets_passes_none_on(tmp_path, capsys):
    folders = [tmp_path / "mine" / version for version in ("v0001", "v0002")]
    for folder in folders:
        RunWriter(folder, "mine", {}, []).finish("never")
    factory = {"_target_": "my_hub.Net", "api_key": SECRETS["file"], "token": SECRETS["variable"]}
    config, manifest = folders[1] / "config.yaml", folders[1] / "manifest.json"
    config.write_text(yaml.safe_dump({"model": {"factory": factory}}))
    reason = f"401 for {SECRETS['file']} at https://me:{SECRETS['url']}@store.test"
    as_released = {
        "overrides": [f"+data.factory.password={SECRETS['override']}"],
        "inputs": {"net": {"factory": factory}},
        "stages": {"net": {"kind": "load_model", "status": "failed", "reason": reason}},
    }
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | as_released))
    before = config.read_bytes(), manifest.read_bytes()

    for arguments in (
        *(["diff", *folders, *form] for form in ([], ["--markdown"], ["--json"])),
        *([tool, folders[1]] for tool in ("show", "junit", "render")),
        *([tool, tmp_path] for tool in ("list", "render")),
    ):
        report_tool([*map(str, arguments)])

    printed = "".join(capsys.readouterr())
    assert "401 for ***" in printed and "api_key" in printed
    assert leaks(tmp_path, printed, but=(config, manifest)) == []
    assert (config.read_bytes(), manifest.read_bytes()) == before
