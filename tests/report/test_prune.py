"""`report prune` removes old reports, and nothing else."""

import io
import json
import os
import shutil
from types import SimpleNamespace

import pytest

from pipeline.report import prune as pruning
from pipeline.report.__main__ import main
from pipeline.report.index.page import write_index
from pipeline.report.store import versions
from pipeline.report.store.manifest import Process
from tests.report.made_up import FORMAT_1, edit, write, write_sweep


@pytest.fixture
def root(tmp_path):
    return tmp_path / "outputs"


@pytest.fixture
def add(root):
    return lambda name="mine", **options: write(versions.claim_version(root, name), **options)


def prune(folder, keep=1, yes=True):
    return main(["prune", str(folder), "--keep", str(keep), *["--yes"] * yes])


def left(folder):
    return sorted(path.name for path in folder.iterdir())


def answer_on_a_terminal(monkeypatch, answer):
    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr("builtins.input", lambda question: answer())


def test_each_experiment_keeps_its_newest_and_the_index_follows(root, add):
    for name in ("a", "a", "a", "b"):
        (add(name) / "index.html").touch()
    write_index(root)

    assert prune(root, keep=2) == 0

    assert (left(root / "a"), left(root / "b")) == (["v0002", "v0003"], ["v0001"])
    index = (root / "index.html").read_text(encoding="utf-8")
    assert ["a/v0001/" in index, "a/v0002/" in index] == [False, True]


def test_one_experiment_is_pruned_by_number_and_no_number_returns(root, add):
    add("other"), add("other")
    for number in (9998, 9999, 10000):
        shutil.copytree(FORMAT_1, root / f"mine/v{number}")
    shutil.rmtree(root / ".versions")

    assert prune(root / "mine") == 0

    assert (left(root / "mine"), left(root / "other")) == (["v10000"], ["v0001", "v0002"])
    assert add().name == "v10001"


def test_no_page_links_to_a_removed_version(root):
    for version in ("v0001", "v0002"):
        folder = shutil.copytree(FORMAT_1, root / "tiny" / version)
        (folder / "index.html").write_text('<a href="../v0001/index.html">Previous</a>')

    prune(root)

    page = (folder / "index.html").read_text(encoding="utf-8")
    assert "95.5%" in page and "../v0001/" not in page


def test_a_page_of_the_users_is_not_replaced_by_an_index(root, add):
    add(), add()
    (root / "index.html").write_text("my site")

    assert prune(root / "mine") == 0

    assert (left(root / "mine"), (root / "index.html").read_text()) == (["v0002"], "my site")


def test_the_space_leaves_out_what_a_link_keeps(root, add, tmp_path, capsys):
    old, _ = add(), add()
    rest = sum(path.stat().st_size for path in old.rglob("*") if path.is_file())
    (old / "weights").write_bytes(bytes(2_000_000 - rest))
    os.link(old / "weights", old / "same_weights")
    (tmp_path / "shared").write_bytes(bytes(5_000_000))
    os.link(tmp_path / "shared", old / "shared")

    prune(root)

    assert "Removed 1 version and freed 2 MB" in capsys.readouterr().out


@pytest.mark.parametrize(("answer", "count"), [("y", 1), ("YES ", 1), ("", 2), ("n", 2)])
def test_it_lists_and_asks(answer, count, root, add, monkeypatch, capsys):
    old, _ = add(), add()
    shown = []
    answer_on_a_terminal(monkeypatch, lambda: shown.append(capsys.readouterr().out) or answer)

    assert prune(root, yes=False) == 0

    assert f"remove  {old.resolve()}" in shown[0] and len(left(root / "mine")) == count


def test_without_a_terminal_a_piped_yes_is_refused(root, add, monkeypatch, capsys):
    add(), add()
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))

    assert prune(root, yes=False) == 1

    assert "--yes" in capsys.readouterr().err and len(left(root / "mine")) == 2


def test_only_what_was_listed_and_is_still_unused_goes(root, add, monkeypatch):
    first, _, _ = add(), add(), add()
    answer_on_a_terminal(monkeypatch, lambda: add(model={"path": f"{first}/model.onnx"}) and "y")

    prune(root, yes=False)

    assert left(root / "mine") == ["v0001", "v0003", "v0004"]


def test_a_run_in_progress_stays_and_does_not_count(root, add):
    add(manifest={"status": "running", "process": Process()})
    add(manifest={"status": "running", "process": Process(host="another")})
    add(manifest={"status": "running", "process": Process(started=0)})  # its process is gone
    add()
    add(manifest={"status": "running", "process": Process()})
    versions.claim_version(root, "mine")  # it has no manifest yet

    prune(root)

    assert left(root / "mine") == ["v0001", "v0002", "v0004", "v0005", "v0006"]


def test_failed_runs_do_not_push_out_the_last_complete_one(root, add):
    for status in ("ok", "ok", "failed", "interrupted"):
        add(manifest={"status": status})

    prune(root)

    assert left(root / "mine") == ["v0002", "v0004"]


def test_what_is_not_a_report_stays(root, add):
    for _ in range(3):
        add()
    (root / "mine/v0001/manifest.json").write_text(json.dumps({"name": "app", "status": "ok"}))
    edit(root / "mine/v0002/manifest.json", lambda it: it.update(schema=2))
    (root / "mine/v0003/manifest.json").write_text("{")
    (root / "mine/v0004").write_text("a file")
    shutil.copytree(FORMAT_1, root / "mine/v0001_paper")
    (root / "mine/v0005").mkdir()
    add()
    before = left(root / "mine")

    assert prune(root) == 0

    assert left(root / "mine") == before


def test_nothing_goes_through_a_link(root, add, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    write(elsewhere / "v0001"), write(elsewhere / "v0002")
    before = sorted(elsewhere.rglob("*"))
    (add() / "data").symlink_to(elsewhere)
    (root / "mine/v0002").symlink_to(elsewhere / "v0001")
    (root / "mine/.v0009.pruning").symlink_to(elsewhere / "v0001")
    (root / "linked").symlink_to(elsewhere)
    add()

    assert (prune(root), prune(root / "linked")) == (0, 1)

    assert left(root / "mine") == [".v0009.pruning", "v0002", "v0003"]
    assert sorted(elsewhere.rglob("*")) == before


def test_what_a_link_or_a_remaining_report_refers_to_stays(root, add):
    tuned, _ = add("modèle"), add("modèle")
    loaded = add("modèle", config={"recipe": "outputs/a/v0001/stages/tuned/recipe.yaml"})
    add("modèle"), add("a"), add("a"), add("a")
    (root / "a/latest").symlink_to("v0002")
    add("compare", model={"path": f"{tuned}/model.onnx"})  # this one goes, so it keeps nothing
    add("compare", model={"path": f"{loaded}/model.onnx"})

    prune(root)

    assert left(root / "modèle") == ["v0003", "v0004"]
    assert left(root / "a") == ["latest", "v0001", "v0002", "v0003"]


def test_a_sweep_goes_whole_and_only_once_its_jobs_are_over(root, add):
    on_a_cluster = {"manifest": {"status": "running", "process": Process(host="node")}}
    write_sweep(root / "mine/v0001", {"seed=0": {}, "seed=1": {}})
    write_sweep(root / "mine/v0002", {"seed=0": on_a_cluster}, status="interrupted")
    queued = write_sweep(root / "mine/v0003", {}, status="interrupted") / ".submitit/7_0"
    queued.mkdir(parents=True)
    (queued / "7_0_submitted.pkl").touch()
    newest = write_sweep(root / "mine/v0004", {"seed=0": {}, "seed=1": {}})

    assert [prune(it) for it in (newest, newest / "jobs", root)] == [1, 1, 0]

    assert (left(root / "mine"), left(newest / "jobs")) == (["v0002", "v0003", "v0004"], ["0", "1"])


def test_a_half_removed_report_is_no_report_and_goes_next_time(root, add, monkeypatch):
    add(), add()
    write_index(root)

    def fail(folder):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patched:
        patched.setattr(pruning.shutil, "rmtree", fail)
        assert prune(root) == 1

    assert left(root / "mine") == [".v0001.pruning", "v0002"]
    assert main(["show", str(root / "mine/.v0001.pruning")]) == 1
    assert "v0001" not in (root / "index.html").read_text(encoding="utf-8")
    assert (prune(root), left(root / "mine")) == (0, ["v0002"])


@pytest.mark.parametrize(("place", "keep"), [("", 0), ("", -1), ("", "two"), ("missing", 1)])
def test_bad_arguments_remove_nothing(place, keep, root, add):
    add(), add()

    assert (prune(root / place, keep), len(left(root / "mine"))) == (1, 2)
