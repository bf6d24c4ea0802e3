"""Pickles that outlive a move of the code: they name no class of ours but by its public name."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import npm_toolkit
from npm_toolkit.data.schema import Schema
from npm_toolkit.linalg.trace import Angles, Record, Trace


def plain_trace(trace: Trace) -> list[dict[str, Any]]:
    return [asdict(record) | {"angles": record.angles and list(record.angles)} for record in trace]


def read_trace(records: list[dict[str, Any]]) -> Trace:
    return tuple(
        Record(
            str(each["stage"]),
            float(each["coherence"]),
            float(each["noise_scale"]),
            float(each["change"]),
            Angles(*map(float, each["angles"])) if each.get("angles") else None,
            each.get("noise_norm"),
            each.get("reference_noise_norm"),
        )
        for each in records
    )


def plain_schema(schema: Schema) -> list[Any]:
    return [schema.numeric, schema.levels, schema.allows_missing, schema.unlisted_is_missing]


# The attributes that hold internal classes, with the way to the archive's plain data and the way back.
_PLAIN_FORMS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "trace": (plain_trace, read_trace),
    "schema": (plain_schema, lambda parts: Schema(*parts)),
}


class Pickled:
    """Pickles as ``npm_toolkit.NAME``, with its trace and schema as plain data.

    All other attributes are left to pickle, so a tensor stays a tensor and an argument stays as it was given.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("npm_toolkit.") and cls.__name__ in dir(npm_toolkit):
            cls.__module__ = "npm_toolkit"

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        ours = [name for name in state if name.rstrip("_") in _PLAIN_FORMS and state[name] is not None]
        plain = {name: _PLAIN_FORMS[name.rstrip("_")][0](state.pop(name)) for name in ours}
        return state | {"_plain": plain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name, plain in vars(self).pop("_plain", {}).items():
            vars(self)[name] = _PLAIN_FORMS[name.rstrip("_")][1](plain)
