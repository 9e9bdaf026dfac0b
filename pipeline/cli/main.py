"""`python -m pipeline`: compose, check, run, and show the outcome."""

from __future__ import annotations

import argparse
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import hydra

from pipeline.cli import launchers
from pipeline.cli.compose import HYDRA_VERSION, compose_experiments, composed_yaml, with_quotes
from pipeline.cli.config_source import Sources, reading_configs
from pipeline.cli.exits import NEVER_BEGAN, REFUSED_OR_FAILED
from pipeline.cli.help import help_text
from pipeline.cli.refusal import note_refusal
from pipeline.cli.sweep.launch import Plan, plan_sweep
from pipeline.core import caller_code, configs, redaction
from pipeline.core.configs.groups import find_file, without_suffix
from pipeline.core.errors import InputError, RefusingParser, with_home
from pipeline.core.interruption import INTERRUPTED
from pipeline.dag.check import Experiment
from pipeline.dag.host_lock import patience
from pipeline.dag.output import safe_output
from pipeline.models.device_names import AUTO
from pipeline.report.store.manifest import FROM_PYTHON
from pipeline.report.views import terminal


def main(arguments: Sequence[str] | None = None) -> int:
    with safe_output():
        try:
            return execute(list(sys.argv[1:] if arguments is None else arguments))
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            return REFUSED_OR_FAILED
        except KeyboardInterrupt:
            print(NEVER_BEGAN, file=sys.stderr)
            return INTERRUPTED


def execute(given: list[str], show: Callable[[Path], None] | None = None) -> int:
    """Returns the exit status. `show` gets the report's folder, in place of the last screen."""
    redaction.remember_environment()
    redaction.remember_overrides(given)
    sys.argv[1:] = redaction.masked_overrides(sys.argv[1:])  # memray, for one, records it
    sources, is_a_run = None, True
    try:
        options = _parse(given)
        given, is_a_run = [*map(with_quotes, options.overrides)], not (options.cfg or options.help)
        sources = _sources(options)
        return _run(options, sources, given, show)
    except (InputError, KeyboardInterrupt) as error:
        if is_a_run:
            note_refusal(str(error) or NEVER_BEGAN, sources, given)
        raise


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The flags are Hydra's, with the same meaning."""
    parser = RefusingParser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd", type=Path)
    parser.add_argument("--config-path", "-cp", type=Path)
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--resolve", action="store_true")
    return parser.parse_intermixed_args(arguments)


def _sources(options: argparse.Namespace) -> Sources:
    folders = [
        with_home(path).resolve() if path else None
        for path in (options.config_path, options.config_dir)
    ]
    for folder in filter(None, folders):
        if not folder.is_dir():
            raise InputError(f"no such config folder: {folder}")
    root, user = folders
    name = without_suffix(options.config_name or "config")
    # A report's config.yaml has the built-in file's name, which Hydra would prefer.
    if root is None and user and user != configs.BUILT_IN and (file := find_file(name, [user])):
        if options.config_name:
            root = user
        else:  # the file may belong to the user's training script instead
            print(f"note: {file} is only read with --config-name config.", file=sys.stderr)
    return Sources(root or configs.BUILT_IN, name, (user,) if user else ())


def _command(options: argparse.Namespace) -> list[str]:
    """The program as the user can call it from this directory, and the flags that find configs."""
    is_script = Path(sys.argv[0]).stem == "quantscope"
    path = Path(sys.argv[0] if is_script else sys.executable).absolute()
    near = path.relative_to(Path.cwd()) if path.parent.parent.is_relative_to(Path.cwd()) else path
    program = path.name if shutil.which(path.name) == str(path) else str(near)
    flags = {it: getattr(options, f"config_{it}") for it in ("dir", "path", "name")}
    given = [f"--config-{name}={value}" for name, value in flags.items() if value]
    start = [program, *["-m", "pipeline"] * (not is_script)]
    return [*([FROM_PYTHON] if caller_code.request else start), *given]


def _run(
    options: argparse.Namespace,
    sources: Sources,
    overrides: list[str],
    show: Callable[[Path], None] | None,
) -> int:
    if options.help:
        terminal.make_console().out(help_text(sources.own_folders), end="")
        return 0
    if options.cfg:
        composed = composed_yaml(sources, overrides, options.resolve)
        if options.cfg == "job":
            terminal.make_console().out(composed, end="")
            return 0
        _let_hydra_print(
            sources, ["--cfg", options.cfg, *["--resolve"] * options.resolve], overrides
        )
        return 0
    patience()  # refuses a bad value before a report is claimed
    experiments = compose_experiments(sources, overrides, options.multirun)
    plan = plan_sweep(sources, overrides) if options.multirun else None
    for note in _launch_notes(plan, overrides, experiments):
        print(f"note: {note}", file=sys.stderr)

    from pipeline.cli.run import run  # late, so that help and refusals do not wait for it

    return run(overrides, experiments, plan, show, _command(options))


def _launch_notes(
    plan: Plan | None, overrides: Sequence[str], experiments: Sequence[Experiment]
) -> Iterator[str]:
    if plan is None:
        if any(item.startswith("hydra/launcher=") for item in overrides):
            yield "the launcher is ignored, since it is only used for a sweep (-m)."
    elif launchers.hides_gpus(plan.launcher) and any(
        each.settings.device.name.startswith(("cuda", AUTO)) for each in experiments
    ):
        yield "submitit_local hides the GPUs from its jobs. Set hydra.launcher.gpus_per_node=1."


def _let_hydra_print(sources: Sources, flags: Sequence[str], overrides: Sequence[str]) -> None:
    """Calls Hydra's own entry point, for `--cfg hydra` and `--cfg all`."""
    own_arguments, sys.argv = sys.argv, [sys.argv[0], *overrides, *flags]
    try:
        with reading_configs(sources):
            hydra.main(str(configs.BUILT_IN), sources.name, HYDRA_VERSION)(lambda config: None)()
    finally:
        sys.argv = own_arguments
