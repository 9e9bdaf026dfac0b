"""`python -m pipeline.report`: lists, shows, renders, compares and prunes stored reports."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from pipeline.core.errors import InputError, RefusingParser, with_home
from pipeline.report.diff import output
from pipeline.report.diff.changes import Tolerances
from pipeline.report.diff.compare import compare
from pipeline.report.index.listing import print_versions
from pipeline.report.index.page import write_index
from pipeline.report.prune import prune
from pipeline.report.store import files as store
from pipeline.report.store import schema
from pipeline.report.views import junit, terminal
from pipeline.report.views import render as views

_STATUSES = {"no_regression": 0, "incomplete": 1, "regression": 3, "incomparable": 3}
_TOLERANCE_HELP = {
    "accuracy": "how far accuracy may fall, as a fraction",
    "agreement": "how far agreement may fall, as a fraction",
    "sqnr_db": "how far an output's SQNR may fall, in dB",
    "speedup": "how far the old speed-up's interval may lie above the new one's, as a fraction",
    "time": "how far the new lower quartile of the times may lie above the old upper one, "
    "as a fraction",
}
_DIFF_RULES = """\
The exit status is 3 on a regression, or if the quality of the model to ship cannot be compared.
It is 1 if a report is refused, or if NEW failed, was interrupted or is still running.

A regression is a figure that worsens by more than its tolerance, or any of these:
  - a gate newly fails, a decision becomes `reject`, or a figure or job is no longer measured
  - an output's worst channel falls by over three times the SQNR tolerance
  - a layer loses its integer kernel, or more quantized layers run in float
  - on a target that you chose, a partition is added, a layer leaves the accelerator, or the
    accelerator's share of the MACs falls by over 0.01
Other metrics may worsen by 0.005 if they are fractions, and otherwise by 0.5% of the old value.
A language model's KL may rise by 10%, and its SQNR is ignored. All SQNRs over 80 dB are equal.
Size, memory, the error of single layers and findings are shown, but are never regressions.

Quality is not comparable if the samples, output, reference or task differ. Another `seed` picks
other samples. Timings are not comparable if the hardware, runtime, threads or input shape differ.
A noisy timing, or a rise in time that the unchanged reference shares, counts only if it is very
large. To fail on a timing that cannot be trusted, set limits.min_speedup in the run.

Sweeps are compared job by job. To compare one job, name its folder, jobs/N. A stored baseline
needs only its JSON files and config.yaml."""


def main(arguments: Sequence[str] | None = None, prog: str = "python -m pipeline.report") -> int:
    try:
        options = _parser(prog).parse_args(arguments)
        return options.command(options) or 0
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


def _parser(prog: str) -> RefusingParser:
    parser = RefusingParser(prog=prog, description="Lists, shows, compares and prunes reports.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, command: Callable[[argparse.Namespace], int | None], purpose: str, *folders: str
    ) -> argparse.ArgumentParser:
        one = commands.add_parser(name, help=purpose, description=purpose)
        one.set_defaults(command=command)
        for folder in folders:
            one.add_argument(folder.lower(), type=_path, metavar=folder)
        return one

    listing = add("list", _list, "list every report under an output root, with its figures")
    listing.add_argument("root", nargs="?", type=_path, default=Path("outputs"), metavar="ROOT")
    add("show", _show, "print a report's summary", "DIR")
    add("render", _render, "rebuild a report's pages, or an output root's index", "DIR")
    _add_diff_options(add("diff", _diff, "compare two reports; a regression exits 3", "OLD", "NEW"))
    xml = add("junit", _junit, "print a report's stages and gates as JUnit XML", "DIR")
    xml.add_argument(
        "--output", "-o", type=_path, metavar="FILE", help="write the XML to this file"
    )
    purpose = "remove the older versions under an output root or an experiment's folder"
    old = add("prune", lambda it: prune(it.dir, it.keep, it.yes), purpose, "DIR")
    words = "how many versions of each experiment to keep"
    old.add_argument("--keep", type=int, required=True, metavar="N", help=words)
    old.add_argument("--yes", action="store_true", help="do not ask before removing them")
    published = add("schema", _schema, "print the JSON Schema of a stored file")
    published.add_argument("file", choices=list(schema.FILES))
    return parser


def _add_diff_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _DIFF_RULES, argparse.RawDescriptionHelpFormatter
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--markdown", action="store_true", help="print Markdown, for a pull request")
    form.add_argument("--json", action="store_true", help="print every figure and change as JSON")
    parser.add_argument("--all", action="store_true", help="show every row, unchanged ones too")
    parser.add_argument("--model", metavar="ID", help="compare only this model's figures")
    parser.add_argument(
        "--allow-incomparable",
        action="store_true",
        help="exit 0 even if the quality of the model to ship could not be compared",
    )
    for name, words in _TOLERANCE_HELP.items():
        flag, default = f"--{name.removesuffix('_db')}-tolerance", getattr(Tolerances, name)
        words += " (default: %(default)s)"
        parser.add_argument(
            flag, dest=name, type=_tolerance, default=default, metavar="X", help=words
        )
    words = "how far any other measurement may worsen, in its own unit; inf ignores it"
    parser.add_argument(
        "--tolerance",
        action="append",
        type=_named_tolerance,
        default=[],
        metavar="NAME=X",
        help=words,
    )


def _path(text: str) -> Path:
    try:
        return with_home(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error).removesuffix(".")) from error


def _tolerance(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise argparse.ArgumentTypeError(f"should be a number from 0 up, or inf, not '{text}'")
    return value


def _named_tolerance(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"should be NAME=X, as in f1=0.01, not '{text}'")
    return name, _tolerance(value)


def _list(options: argparse.Namespace) -> None:
    print_versions(options.root)


def _show(options: argparse.Namespace) -> None:
    terminal.show(store.read_report(options.dir))


def _render(options: argparse.Namespace) -> None:
    if _is_output_root(options.dir):
        write_index(options.dir, afresh=True)
        print(options.dir.absolute() / "index.html")
        return
    report = store.read_report(options.dir)
    for each in (*report.jobs.values(), *report.comparisons.values(), report):
        for stage_id, result in each.results.items():
            views.write_tables(each.folder / store.STAGES_FOLDER / stage_id, result)
        with store.damage_refused(each.folder):
            views.write_pages(each)
    print(report.folder / "index.html")


def _is_output_root(folder: Path) -> bool:
    is_report = (folder / store.MANIFEST_FILE).exists()
    return not is_report and any(folder.glob("*/v[0-9][0-9][0-9][0-9]*/"))


def _diff(options: argparse.Namespace) -> int:
    given = {name: getattr(options, name) for name in _TOLERANCE_HELP}
    tolerances = Tolerances(**given, by_name=dict(options.tolerance))
    old, new = store.read_report(options.old), store.read_report(options.new)
    with store.damage_refused(f"{options.old} or {options.new}"):
        found = compare(old, new, tolerances, options.model)
    if options.json:
        sys.stdout.write(output.as_json(found))
    elif options.markdown:
        terminal.make_console().out(output.as_markdown(found, options.all).rstrip())
    else:
        output.print_comparison(found, options.all)
    is_allowed = found.outcome == "incomparable" and options.allow_incomparable
    return 0 if is_allowed else _STATUSES[found.outcome]


def _junit(options: argparse.Namespace) -> None:
    report = store.read_report(options.dir)
    if options.output:
        junit.write_junit(report, options.output)
    else:
        sys.stdout.write(junit.junit_xml(report))


def _schema(options: argparse.Namespace) -> None:
    sys.stdout.write(schema.schema_text(options.file))


if __name__ == "__main__":
    sys.exit(main())
