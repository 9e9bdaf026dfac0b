"""Damage, limits and faults of the cache, as a run meets them."""

import errno
import json
import os
import shutil
import stat

import pytest
import torch

from pipeline.cache import entry, saved_models


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def edit_the_result(file):
    record = json.loads(file.read_text())
    record["result"]["summary"]["final_loss"] = 0
    file.write_text(json.dumps(record))


def test_a_damaged_entry_is_made_again(project):
    first = project.run()
    (folder,) = project.entries()

    for name, damage in (
        ("model.pt", flip_a_bit),
        ("model.pt", os.unlink),
        ("entry.json", edit_the_result),
        ("entry.json", lambda file: file.write_text("")),
    ):
        damage(folder / name)
        run = project.run()

        assert run.status() == "ok" and f"was damaged: {name}" in run.reason()
        assert run.result() == first.result() and torch.equal(run.weights(), first.weights())
    assert project.run().status() == "cached"


def test_an_entry_under_another_key_is_not_taken(project):
    first, other = project.run(), project.run({"seed": 1})
    shutil.rmtree(project.cache / f"{first.key()}.entry")
    (project.cache / f"{other.key()}.entry").rename(project.cache / f"{first.key()}.entry")

    again = project.run()

    assert again.status() == "ok" and torch.equal(again.weights(), first.weights())


def test_a_report_has_its_own_copy_and_save_keeps_its_meaning(project):
    unsaved = project.run(float={"save": False})
    saved_later = project.run()
    shutil.rmtree(project.cache)
    saved, copied = project.run(), project.run()
    not_copied = project.run(float={"save": False})

    assert [run.status() for run in (saved_later, copied, not_copied)] == ["cached"] * 3
    for run in (unsaved, not_copied):
        assert run.result()["summary"]["file"] is None
        assert [file.name for file in run.file("float", "").iterdir()] == ["result.json"]
    assert copied.file("float", "model.pt").lstat().st_nlink == 1
    shutil.rmtree(project.cache)
    for run in (saved_later, copied):
        assert run.result() == saved.result() and torch.equal(run.weights(), saved.weights())


def test_a_profiled_stage_really_runs(project):
    project.run()

    run = project.run({"profiler": {"kind": "cpu_memory", "stages": ["float"]}})

    assert run.status() == "ok" and "profiled" in run.reason()


def test_an_entry_over_the_limit_is_not_kept_and_costs_no_other(project):
    project.run()
    (kept,) = project.entries()

    run = project.run({"seed": 1, "cache_limit_gb": 1e-6})

    assert "cache_limit_gb (1e-06)" in run.reason()
    assert list(project.cache.iterdir()) == [kept]


def test_an_entry_that_goes_while_it_is_read_is_a_plain_miss(project, monkeypatch):
    first = project.run()
    copy = entry.Entry.copy_to

    def copy_and_clear(self, *arguments):
        shutil.rmtree(self.folder)
        copy(self, *arguments)

    monkeypatch.setattr(entry.Entry, "copy_to", copy_and_clear)
    run = project.run()

    assert (run.status(), run.reason()) == ("ok", None)
    assert torch.equal(run.weights(), first.weights())


def test_an_unwritable_cache_costs_a_note(project, capfd):
    run = project.run({"cache_dir": "x.npz/cache"})

    assert run.status() == "ok" and run.file("float", "model.pt").is_file()
    assert run.reason().startswith("not cached")
    assert str(project.folder / "x.npz/cache") in run.reason()
    assert run.reason() in capfd.readouterr().err


def test_a_full_disk_costs_a_note_and_leaves_nothing(project, monkeypatch):
    def fill_the_disk(made, given, folder):
        (folder / "model.pt").write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(saved_models, "write", fill_the_disk)
    run = project.run()

    assert run.status() == "ok" and run.reason().endswith(os.strerror(errno.ENOSPC))
    assert list(project.cache.iterdir()) == []


@pytest.mark.skipif(os.name != "posix", reason="needs owners")
def test_the_cache_is_private_and_another_users_entry_is_not_loaded(project, monkeypatch):
    project.run()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (project.cache, *project.entries())]
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)

    run = project.run()

    assert modes == [0o700, 0o700]
    assert run.status() == "ok" and "belongs to another user" in run.reason()


def test_a_file_in_an_entrys_place_is_replaced(project):
    project.run()
    (folder,) = project.entries()
    shutil.rmtree(folder)
    folder.write_text("junk")

    assert [project.run().status() for _ in range(2)] == ["ok", "cached"]


class Marks:
    def __reduce__(self):
        return os.mkdir, ("was_loaded",)


def test_an_entry_from_somebody_elses_output_folder_runs_no_code(project):
    key = project.run().key()
    (folder,) = project.entries()
    record = entry.Entry(folder, key).record
    (folder / entry.RECORD_FILE).unlink()
    torch.save(Marks(), folder / "model.pt")
    entry.seal(folder, record)

    first, again = project.run(), project.run()

    assert (first.key(), first.status(), again.status()) == (key, "ok", "cached")
    assert not (project.folder / "was_loaded").exists()
