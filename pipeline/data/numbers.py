"""Numbers as the cells of a table spell them."""

from __future__ import annotations

import re
from collections.abc import Mapping

from pipeline.errors import InputError

NUMBER = re.compile(r"[-+−]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?|(?i:true|false)")
MISSING = ("", "nan", "na", "n/a", "#n/a", "null")

_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}")


def read_numbers(places: Mapping[str, str]) -> dict[str, float | None]:
    """Each cell's number, or None. `places` says where each stands."""
    numbers = [cell for cell in places if NUMBER.fullmatch(cell)]
    commas = [cell for cell in numbers if "," in cell]
    unclear = [cell for cell in commas if _THOUSANDS.fullmatch(cell)]
    dotted = [cell for cell in numbers if "." in cell]
    if unclear and (dotted or unclear == commas):
        raise _in_doubt(unclear[0], places)
    for cell in dotted if commas else ():
        if _THOUSANDS.fullmatch(cell.replace(".", ",")):
            raise _in_doubt(cell, places)
    return dict.fromkeys(places) | {cell: _value(cell) for cell in numbers}


def _value(cell: str) -> float:
    if cell.isalpha():
        return float(cell.casefold() == "true")
    return float(cell.replace(",", ".").replace("−", "-"))


def _in_doubt(cell: str, places: Mapping[str, str]) -> InputError:
    return InputError(
        f"{places[cell]}: '{cell}' could have decimals or a thousands separator. Save the "
        "numbers with a decimal point and no separator."
    )
