"""Numbers as the cells of a table spell them."""

from __future__ import annotations

import re
from collections.abc import Mapping

from pipeline.core.errors import InputError

_PLAIN = r"(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?"
_GROUPED = r"\d{1,3}((,\d{3})+\.\d+|(\.\d{3})+,\d+|([\xa0\u202f]\d{3})+([.,]\d+)?)"
NUMBER = re.compile(rf"[-+−]?({_PLAIN}|{_GROUPED})|(?i:true|false)")
MISSING = ("", "nan", "na", "n/a", "#n/a", "null")

_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}")


def read_numbers(places: Mapping[str, str]) -> dict[str, float | None]:
    """Each cell's number, or None. `places` says where each stands."""
    numbers = [cell for cell in places if NUMBER.fullmatch(cell)]
    commas = [cell for cell in numbers if cell.rfind(",") > cell.rfind(".")]
    unclear = [cell for cell in commas if _THOUSANDS.fullmatch(cell)]
    dotted = [cell for cell in numbers if cell.rfind(".") > cell.rfind(",")]
    if unclear and (dotted or unclear == commas):
        raise _in_doubt(unclear[0], places)
    for cell in dotted if commas else ():
        if _THOUSANDS.fullmatch(cell.replace(".", ",")):
            raise _in_doubt(cell, places)
    return dict.fromkeys(places) | {cell: _value(cell) for cell in numbers}


def _value(cell: str) -> float:
    if cell.isalpha():
        return float(cell.casefold() == "true")
    ungrouped = re.sub(r"\s|[.,](?=.*[.,])", "", cell)
    return float(ungrouped.replace(",", ".").replace("−", "-"))


def _in_doubt(cell: str, places: Mapping[str, str]) -> InputError:
    return InputError(
        f"{places[cell]}: '{cell}' could have decimals or a thousands separator. Save the "
        "numbers with a decimal point and no separator."
    )
