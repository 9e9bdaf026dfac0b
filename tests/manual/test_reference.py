"""The reference is what the code says, and the hand-written lists leave nothing out."""

import inspect
import re
import subprocess
import sys
from typing import Annotated, Any, Literal

import pytest
from pydantic import Field, PositiveInt, create_model

import pipeline
import pipeline.profiling
from pipeline.core.configs.fields import UserCode
from pipeline.core.configs.wording import default_words, type_words
from pipeline.core.limits import Limits
from pipeline.dag import reference
from pipeline.report.catalogue import CATALOGUE
from pipeline.stages.analyses import Analysis
from pipeline.stages.registry import KINDS
from tests.manual.pages import ROOT, page


def section(heading):
    return page("reference").partition(f"\n{heading}\n")[2].partition("\n#")[0]


def first_cells(heading):
    return set(re.findall(r"^\| `([\w.]+)`", section(heading), re.M))


def test_the_reference_is_up_to_date():
    is_current = page("reference") == reference.reference()

    assert is_current, f"docs/reference.md is stale. Run: {reference.COMMAND}"


def test_the_options_are_described_without_torch():
    code = "import sys, pipeline.dag.reference as r; r.reference(); print('torch' in sys.modules)"

    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)

    assert printed == "False\n"


@pytest.mark.parametrize("kind", KINDS)
def test_every_option_has_a_row_under_its_kind(kind):
    listed = "".join(re.findall(r"^It takes these .*", section(f"### `{kind}`"), re.M))
    shared = set(re.findall(r"`(\w+)`", listed))
    shared |= {"models", "data"} if issubclass(KINDS[kind], Analysis) else set()

    assert shared <= first_cells("### Shared options") | first_cells("## Limits")
    assert first_cells(f"### `{kind}`") | shared == set(KINDS[kind].model_fields) - {"kind"}


def test_every_finding_that_the_source_raises_has_a_row_and_no_other():
    source = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("pipeline/**/*.py"))
    lines = re.findall(r"\bcode(?:, \w+)? ?= ?(\".*)", source)
    raised = {code for line in lines for code in re.findall(r'(?:^|else )"(\w+)"', line)}
    raised |= set(re.findall(r'\.(?:finding|coarseness)\(\s*"(\w+)"', source))

    assert raised == first_cells("## Findings") == set(CATALOGUE)


def test_an_option_with_no_meaning_is_refused(monkeypatch):
    class Bare(Analysis):
        """It has a purpose."""

        depth: int = 1

    monkeypatch.setitem(KINDS, "bare", Bare)

    with pytest.raises(ValueError, match="description of Bare's `depth`"):
        reference.reference()


@pytest.mark.parametrize(
    ("annotation", "default", "words"),
    [
        (PositiveInt | None, None, ("integer > 0", "`null`")),
        (Annotated[float | None, Field(ge=0, le=1)], 1.0, ("number ≥ 0, ≤ 1", "`1`")),
        (Literal[8, "float"], 8, ("`8`, `float`", "`8`")),
        (list[int | str], ["a", 1], ("list of (integer or text)", "`[a, 1]`")),
        (dict[str, bool], {"a": True}, ("mapping of text to boolean", "`{a: true}`")),
        (UserCode | dict[str, Any], ..., ("code or mapping", "required")),
    ],
)
def test_types_and_defaults_in_words(annotation, default, words):
    field = create_model("Options", option=(annotation, default)).model_fields["option"]

    assert (type_words(field), default_words(field)) == words


@pytest.mark.parametrize("kind", [kind for kind in KINDS if issubclass(KINDS[kind], Analysis)])
def test_a_function_has_the_options_and_defaults_of_its_stage(kind):
    def plain(value):
        return list(value) if isinstance(value, tuple) else value

    fields = {name: field for name, field in KINDS[kind].model_fields.items() if name != "kind"}
    parameters = inspect.signature(getattr(pipeline, kind)).parameters

    assert set(parameters) == set(fields)
    for name, field in fields.items():
        if not field.is_required() and name != "device":  # which a stage takes from its group
            default = field.get_default(call_default_factory=True)
            assert plain(parameters[name].default) == plain(default), name


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("python", [*pipeline.__all__, *pipeline.profiling.__all__]),
        ("reference", list(Limits.model_fields)),
    ],
)
def test_a_page_names_all_that_it_covers(name, names):
    assert [item for item in names if not re.search(rf"`{item}\b", page(name))] == []
