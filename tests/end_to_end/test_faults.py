"""Signals, kills, full disks and crowds, on real processes. One file, to warm torch up once."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pipeline.cli.exits import NEVER_BEGAN
from pipeline.report.__main__ import main as reports
from pipeline.report.store import files as store
from pipeline.report.store import versions
from tests.end_to_end.forked_runs import COMMAND, MISHAPS, Lab, is_gone, wait_for

if os.name != "posix":
    pytest.skip("needs signals and fork", allow_module_level=True)

STOPPED_AT_WORK = ["ok", "ok", "skipped", "skipped"]
KILLED = "its process was killed or crashed"
NO_SPACE = "No space left on device. Free some space, or set another output_root."
TOO_LARGE = "File too large. Raise the limit on file size"


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


def indexed(lab):
    """Each version's status on the index page."""
    rows = re.findall(r"<tr.*?</tr>", (lab.root / "index.html").read_text(), re.DOTALL)
    found = (re.search(r">(v\d{4})<.*?\b(ok|running|failed|interrupted)<", r, re.S) for r in rows)
    return {row[1]: row[2] for row in found if row}


def assert_interrupted(lab, said, reason):
    assert (lab.manifest()["status"], lab.manifest()["reason"]) == ("interrupted", reason)
    assert lab.statuses() == STOPPED_AT_WORK
    assert list(store.read_report(lab.report).results) == ["samples", "net"]
    assert not (lab.report / "stages/work").exists()
    assert "Incomplete" in (lab.report / "index.html").read_text()
    assert indexed(lab) == {"v0001": "interrupted"}
    assert f"Interrupted: {reason}." in said
    assert re.search(r"\b2 stages", said) and f"Report: {lab.report / 'index.html'}" in said
    assert lab.litter() == []


@pytest.mark.parametrize(
    ("send", "number", "status", "cause"),
    [
        (os.killpg, signal.SIGINT, 130, "Ctrl-C stopped it"),
        (os.killpg, signal.SIGTERM, 130, "SIGTERM stopped it"),
        (os.kill, signal.SIGHUP, 130, "SIGHUP stopped it"),
        (os.kill, signal.SIGKILL, -9, KILLED),
        (os.killpg, signal.SIGKILL, -9, KILLED),
    ],
)
def test_a_signal_keeps_the_finished_stages_and_leaves_nothing_else(
    send, number, status, cause, lab
):
    run = lab.start(how="litters")
    family = run.wait_until()
    assert indexed(lab) == {"v0001": "running"}

    send(run.pid, number)

    code, said = run.end()
    assert code == status
    assert_interrupted(lab, said, f"{cause} at stage 'work'")
    assert len(family) == 4  # the watchdog, the fork server, the program and the worker
    wait_for(lambda: all(map(is_gone, family)))


@pytest.mark.parametrize(
    ("how", "planted", "status"),
    [
        ("returns_early", (), 130),
        ("wraps", (), 130),
        ("carries_on", ("no_echo",), 130),
        ("hang_in_native_code", ("short_patience",), -9),
    ],
)
def test_a_stage_cannot_hide_a_signal(how, planted, status, lab):
    run = lab.start(how=how, planted=planted)
    run.wait_until()

    os.kill(run.pid, signal.SIGINT)
    if how == "carries_on":
        run.wait_until("swallowed")
        os.kill(run.pid, signal.SIGINT)

    code, said = run.end()
    assert code == status
    assert_interrupted(lab, said, "Ctrl-C stopped it at stage 'work'")


def test_a_terminal_gets_a_live_bar_and_its_cursor_back_from_a_stage_that_goes_on(lab):
    run = lab.start(how="carries_on", ends=os.openpty())
    run.wait_until()

    os.kill(run.pid, signal.SIGTERM)  # only once, as a scheduler does

    code, said = run.end()
    assert code == 130
    assert_interrupted(lab, said, "SIGTERM stopped it at stage 'work'")
    assert "started" not in said
    assert said.rindex("\x1b[?25h") > said.rindex("\x1b[?25l")


def test_with_its_watchdog_killed_too_a_run_reads_as_interrupted(lab, capsys):
    timing = "+stages.timing={kind:latency,models:[net],data:samples}"
    run = lab.start(timing, f"stages.net.factory={MISHAPS}.StuckWhenTimed")
    family = run.wait_until()
    (watchdog,) = (each for each in family if "watchdog" in " ".join(each.cmdline()[3:4]))

    watchdog.kill()
    os.kill(run.pid, signal.SIGKILL)

    run.end()
    if sys.platform != "linux":  # only the watchdog can end a process in native code there
        for process in family:
            process.kill()
    wait_for(lambda: all(map(is_gone, family)))
    assert (len(family), lab.manifest()["status"]) == (3, "running")
    for command, folder in (("list", lab.root), ("show", lab.report), ("render", lab.report)):
        assert reports([command, str(folder)]) == 0
    assert " ".join(capsys.readouterr().out.split()).count("at stage 'timing'") == 2
    assert KILLED in (lab.report / "index.html").read_text()
    assert list(store.read_report(lab.report).results) == ["samples", "net", "work", "last"]

    assert len([*lab.folder.glob("tmp/quantscope*")]) == 1
    assert lab.start().end()[0] == 0
    assert indexed(lab) == {"v0001": "interrupted", "v0002": "ok"}
    assert [*lab.folder.glob("tmp/quantscope*")] == []


@pytest.mark.parametrize("module", ["hydra", "torch"])
def test_ctrl_c_during_an_import(module, lab):
    stalls = "import os, time; os.write(7, b'.'); time.sleep(600)"
    reader, writer = os.pipe()
    (lab.folder / f"{module}.py").write_text(stalls.replace("7", str(writer)))
    stages = "~stages", "+stages={net:{kind:load_model,factory:json.loads}}"
    with subprocess.Popen(
        [sys.executable, "-m", "pipeline", *COMMAND, *stages],
        cwd=lab.folder,
        stderr=subprocess.PIPE,
        text=True,
        pass_fds=[writer],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(writer)
        with os.fdopen(reader, "rb") as stream:
            assert stream.read(1), process.stderr.read()
        process.send_signal(signal.SIGINT)
        said = process.stderr.read()

    assert process.returncode == 130
    if module == "hydra":
        assert said == f"{NEVER_BEGAN}\n"
        assert not lab.root.exists()
    else:
        assert re.match("Interrupted: Ctrl-C.*'net'.*\n0 stages", said)
        assert lab.manifest()["status"] == "interrupted"


@pytest.mark.parametrize(
    ("event", "code", "status", "words"),
    [
        (signal.SIGINT, 0, "ok", "No faults found"),
        (signal.SIGKILL, -9, "interrupted", f"{KILLED} after its last stage"),
        ("breaks", 1, "failed", "could not be drawn: ZeroDivisionError: a chart divides by zero"),
    ],
)
def test_a_mishap_over_the_pages_costs_no_result(event, code, status, words, lab):
    outcome, said = lab.start(planted=("before_pages", event)).end()

    assert (outcome, lab.manifest()["status"], indexed(lab)) == (code, status, {"v0001": status})
    assert words in said
    assert len(store.read_report(lab.report).results) == 4
    assert (lab.report / "index.html").is_file() == (event != "breaks")
    assert lab.litter() == []


def test_a_closed_screen_loses_nothing_and_a_forked_worker_still_dies_of_sigterm(lab):
    run = lab.start(how="ends_a_worker")
    run.close_screen()

    assert run.end()[0] == 0
    assert (lab.statuses(), indexed(lab)) == (["ok"] * 4, {"v0001": "ok"})


@pytest.mark.parametrize(
    ("planted", "file", "statuses"),
    [
        (("full_disk_from", "outputs/index.html"), "outputs/index.html", ["skipped"] * 4),
        (("full_disk_from", "work/rows.csv"), "rows.csv", ["ok", "ok", "failed", "skipped"]),
        (("full_disk_from", "v0001/index.html"), "v0001/index.html", ["ok"] * 4),
        (("full_disk_from", "report.md"), "report.md", ["ok"] * 4),
        (("full_disk_from", "outputs/index.html", 2), "outputs/index.html", ["ok"] * 4),
        (("log_on_a_full_disk",), "run.log", ["skipped"] * 4),
    ],
)
def test_a_full_disk_ends_the_run_with_its_cause(planted, file, statuses, lab):
    if file == "run.log" and not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")

    code, said = lab.start(planted=planted).end()

    assert (code, lab.manifest()["status"], lab.statuses()) == (1, "failed", statuses)
    assert re.search(rf"^error: cannot write \S+{file}: {NO_SPACE}\n.* Report: ", said, re.M)
    assert len(store.read_report(lab.report).results) == statuses.count("ok")
    assert len([*lab.report.glob("stages/*")]) == statuses.count("ok")
    assert not any("No faults" in page.read_text() for page in lab.report.glob("index.html"))
    assert lab.litter() == []


def test_a_manifest_that_cannot_be_closed_reads_as_interrupted(lab):
    code, said = lab.start(planted=("full_disk_from", "manifest.json", 6, True)).end()

    report = store.read_report(lab.report)
    assert (code, report.manifest.status) == (1, "interrupted")
    assert list(report.results) == ["samples", "net"]
    assert f"manifest.json: {NO_SPACE}" in said
    assert "last" not in said.replace(str(lab.folder), "")


def test_no_room_for_the_config_is_a_refusal(lab):
    code, said = lab.start(planted=("full_disk_from", "config.yaml")).end()

    assert (code, said) == (1, f"error: cannot write {lab.report}/config.yaml: {NO_SPACE}\n")
    assert versions.versions(lab.report.parent) == []


@pytest.mark.parametrize(
    ("arguments", "how", "status", "file"),
    [
        (
            ["~stages.work", "+stages.fit={kind:train,model:net,data:samples,epochs:1}"],
            "works",
            1,
            "fit/model.pt",
        ),
        (
            ["~stages.work", "+stages.fit={kind:fuse,model:net,data:samples}"],
            "works",
            1,
            "fit/model.pt2",
        ),
        ([], "aborts_on_a_full_disk", -9, "work/model.pt2"),
    ],
)
def test_a_model_that_does_not_fit_is_named_and_removed(arguments, how, status, file, lab):
    code, said = lab.start(*arguments, how=how, planted=("file_size_limit", 500_000)).end()

    assert (code, lab.manifest()["status"]) == (status, "failed")
    assert f"error: cannot write {lab.report}/stages/{file}: {TOO_LARGE}" in said
    assert lab.manifest()["stages"][file.partition("/")[0]]["status"] == "failed"
    assert [*lab.report.rglob("model.*")] == []
    assert "net" in store.read_report(lab.report).results


def test_another_full_disk_costs_only_its_stage(lab):
    code, said = lab.start(how="fills_another_disk").end()

    assert (code, lab.statuses()) == (1, ["ok", "ok", "failed", "ok"])
    assert "TMPDIR" in said


def test_an_output_root_that_cannot_be_made_is_refused_before_torch(lab):
    (lab.folder / "outputs").touch()

    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pipeline", "+experiment=check"],
        cwd=lab.folder,
        capture_output=True,
        text=True,
        check=False,
    )

    *imports, refusal = done.stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in imports}
    assert (done.returncode, "hydra" in imported, "torch" in imported) == (1, True, False)
    assert re.search("outputs: outputs .*not a folder.*output_root", refusal)


def test_eight_runs_at_once_of_which_one_is_killed(lab):
    runs = [lab.start(f"+seed={seed}", how="meets_the_others") for seed in range(8)]
    runs[3].wait_until(times=8)

    os.kill(runs[3].pid, signal.SIGKILL)
    (lab.folder / "go").touch()

    assert [run.end()[0] for run in runs] == [0, 0, 0, -9, 0, 0, 0, 0]
    stored = {folder.name: lab.manifest(folder) for folder in (lab.root / "mine").iterdir()}
    assert sorted(stored) == [f"v000{number}" for number in range(1, 9)]
    assert {each["overrides"][-1]: each["status"] for each in stored.values()} == {
        f"+seed={seed}": "interrupted" if seed == 3 else "ok" for seed in range(8)
    }
    assert indexed(lab) == {version: each["status"] for version, each in stored.items()}
    assert lab.litter() == []


@pytest.mark.parametrize(
    ("launcher", "number", "status"),
    [("joblib", signal.SIGKILL, -9), ("basic", signal.SIGHUP, 130)],
)
def test_a_sweep_that_is_ended_leaves_a_closed_report_and_no_process(launcher, number, status, lab):
    sweep = lab.start("-m", "+seed=1", f"hydra/launcher={launcher}", how="hang")
    family = sweep.wait_until()

    os.kill(sweep.pid, number)

    code, said = sweep.end()
    assert list(store.read_report(lab.report).jobs[0].results) == ["samples", "net"]
    assert (code, indexed(lab)) == (status, {"v0001": "interrupted"})
    assert [job["status"] for job in lab.manifest()["jobs"]] == ["interrupted"]
    assert re.search(r"\b0 jobs", said) and f"Report: {lab.report / 'index.html'}" in said
    wait_for(lambda: all(map(is_gone, family)))


def test_a_sweep_starts_no_job_after_one_that_found_no_room(lab):
    code, said = lab.start("-m", "+seed=1,2", planted=("file_size_limit_for_jobs", 100)).end()

    first, second = lab.manifest()["jobs"]
    assert (code, lab.manifest()["status"]) == (1, "failed")
    assert "no room" in first["reason"] and second["reason"].startswith("it never started")
    assert "job 1" not in said and "Free some space" in said
    assert lab.litter() == []


def test_a_failed_gate_exits_3_and_a_killed_run_leaves_no_green_junit(lab):
    def counts():
        root = ElementTree.parse(lab.folder / "ci/junit.xml").getroot()
        return root.get("failures"), root.get("errors")

    assert lab.start("+junit=ci/junit.xml", "+limits.min_speedup=1").end()[0] == 3
    assert counts() == ("1", "0")

    run = lab.start("+junit=ci/junit.xml", how="hang")
    run.wait_until()
    os.killpg(run.pid, signal.SIGKILL)
    run.end()
    assert counts() == ("0", "1")


def test_the_run_after_a_kill_takes_the_trained_model_from_the_cache(lab):
    training = (
        "+stages.fit={kind:train,model:net,data:samples,epochs:1}",
        "stages.work.models=[fit]",
    )
    killed = lab.start(*training, how="hang")
    killed.wait_until()
    os.killpg(killed.pid, signal.SIGKILL)
    killed.end()

    assert lab.start(*training).end()[0] == 0

    reports = lab.report, lab.report.with_name("v0002")
    assert [lab.manifest(each)["stages"]["fit"]["status"] for each in reports] == ["ok", "cached"]
    assert len({(each / "stages/fit/model.pt").read_bytes() for each in reports}) == 1
