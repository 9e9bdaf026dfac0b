"""What is settled, or refused, before a sweep starts."""

import os

import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

from pipeline.cli.config_source import Sources
from pipeline.cli.main import main
from pipeline.cli.sweep.job import Job
from pipeline.cli.sweep.launch import plan_sweep
from pipeline.core import extras


@pytest.fixture
def refusal(tmp_path, capsys):
    def refused(*overrides):
        assert main(["-m", "+experiment=check", f"output_root={tmp_path}/out", *overrides]) == 1
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err

    return refused


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["hydra/launcher=jobli"], "Did you mean 'joblib'"),
        (["hydra/launcher=joblib", "hydra.launcher.n_job=2"], "Did you mean 'n_jobs'"),
        (["hydra/launcher=joblib", "hydra.launcher.n_jobs=all"], "hydra.launcher.n_jobs=all"),
        (["hydra/launcher=basic,joblib"], "cannot be swept"),
        (["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"], "must be 1"),
        (["hydra/launcher=submitit_slurm"], "sbatch is not on the PATH"),
        (["seed=range(3,3)"], "no jobs"),
    ],
)
def test_a_bad_launch_is_refused(overrides, words, refusal, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))

    assert words in refusal(*overrides)


@pytest.mark.parametrize(("name", "extra"), [("joblib", "joblib"), ("submitit_slurm", "submitit")])
def test_a_missing_launcher_is_named_with_its_extra(name, extra, refusal, monkeypatch):
    Plugins.instance()
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], f"{name}.yaml")

    assert extras.install_command(extra) in refusal(f"hydra/launcher={name}")


def test_an_experiment_may_choose_its_launcher_and_what_to_sweep(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "defaults: [check, {override /hydra/launcher: joblib}, _self_]\n"
        "hydra: {sweeper: {params: {seed: '1,2'}}}\n"
    )
    overrides = ["+experiment=mine", "threads=3,4", "hydra.launcher.n_jobs=5"]

    plan = plan_sweep(Sources(user_folders=(tmp_path,)), overrides)

    assert plan.launcher.n_jobs == 5
    assert plan.jobs == [
        [f"seed={seed}", "+experiment=mine", f"threads={threads}"]
        for seed in (1, 2)
        for threads in (3, 4)
    ]


def test_joblibs_limit_on_threads_becomes_a_share_and_leaves_the_environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2", "A": "b"})
    job = Job(Sources(), tmp_path, "mine", tmp_path, [], True, {"MKL_NUM_THREADS": "6"}, False)

    assert job._environment() == ({"MKL_NUM_THREADS": "6", "A": "b"}, 2)
