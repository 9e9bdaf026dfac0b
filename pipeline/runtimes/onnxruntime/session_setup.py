"""The provider and options that a user chooses for onnxruntime. Config checks read this file, so it
imports neither torch nor onnxruntime."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator

from pipeline.core.errors import InputError, did_you_mean

# The SessionOptions that take a word, each with its enum and the enum's member for each word.
_LEVELS = {"disable": "ORT_DISABLE_ALL"}
_LEVELS |= {word: f"ORT_ENABLE_{word.upper()}" for word in ("basic", "extended", "all")}
_MODES = {"sequential": "ORT_SEQUENTIAL", "parallel": "ORT_PARALLEL"}
CHOICES = {
    "graph_optimization_level": ("GraphOptimizationLevel", _LEVELS),
    "execution_mode": ("ExecutionMode", _MODES),
}
ATTRIBUTES = {
    "enable_cpu_mem_arena": bool,
    "enable_mem_pattern": bool,
    "enable_mem_reuse": bool,
    "use_deterministic_compute": bool,
    "inter_op_num_threads": int,
}


def _flattened(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Hydra splits a dotted key in an override into nested mappings."""
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _checked_value(key, value) for key, value in _flattened(options)}


def _checked_value(key: str, value: Any) -> Any:
    if key in CHOICES:
        words = CHOICES[key][1]
        given = str(getattr(value, "name", value))  # onnxruntime's own enum is accepted too
        for word, member in words.items():
            if given in (word, member):
                return word
        raise InputError(f"{key} cannot be '{given}'. {did_you_mean(given, words)}")
    if key in ATTRIBUTES:
        if type(value) is not ATTRIBUTES[key] or not isinstance(value, int) or value < 0:
            wanted = "true or false" if ATTRIBUTES[key] is bool else "a count"
            raise InputError(f"{key} should be {wanted}, not {value!r}")
    elif key == "intra_op_num_threads":
        raise InputError("intra_op_num_threads is set by the option `threads`")
    elif "." not in key:
        raise InputError(
            f"'{key}' is neither a session option nor a dotted config entry such as "
            f"session.x64quantprecision. {did_you_mean(key, [*CHOICES, *ATTRIBUTES])}"
        )
    elif not isinstance(value, str | int | float):
        raise InputError(f"{key} should be text or a number, not {value!r}")
    return value


# The types of the options `session_options` and `provider_options`, for functions and stages.
SessionOptions = Annotated[dict[str, Any], AfterValidator(_checked)]
ProviderOptions = dict[str, str | bool | int | float]


@dataclass(frozen=True)
class SessionSetup:
    provider: str | None = None  # None: the device's default provider
    provider_options: Mapping[str, Any] = field(default_factory=dict)
    session_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "session_options", _checked(self.session_options))

    def apply(self, options: Any) -> None:
        """Set these options on onnxruntime's SessionOptions."""
        import onnxruntime

        for key, value in self.session_options.items():
            if key in CHOICES:
                enum, members = CHOICES[key]
                setattr(options, key, getattr(getattr(onnxruntime, enum), members[value]))
            elif key in ATTRIBUTES:
                setattr(options, key, value)
            else:
                options.add_session_config_entry(key, as_entry(value))


def as_entry(value: Any) -> str:
    """A value as a config entry: onnxruntime takes text, with "1" for true."""
    return str(int(value) if isinstance(value, bool) else value)
