"""TOML tables into dataclasses, led by their annotations, with messages that name the key."""

import json
import re
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin

from ensemble_diag._messages import suggestion

_TYPE_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


class BadKey(ValueError):
    """What is wrong with one key. Whoever knows the file adds its name."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"`{key}` {problem}")


def child(key: str, name: str) -> str:
    """The dotted key of an entry in a table, as TOML spells it."""
    spelled = name if re.fullmatch(r"[\w-]+", name) else json.dumps(name, ensure_ascii=False)
    return f"{key}.{spelled}" if key else spelled


def converted(value: Any, annotation: Any, key: str = "") -> Any:
    """`value` as the annotated type."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is UnionType:  # always `X | None`, and TOML has no null
        return converted(value, arguments[0], key)
    if origin is tuple:
        items = enumerate(_of_type(value, list, key))
        return tuple(converted(item, arguments[0], f"{key}[{i}]") for i, item in items)
    if origin is Mapping:
        table = _of_type(value, dict, key)
        return {name: converted(item, arguments[1], child(key, name)) for name, item in table.items()}
    if is_dataclass(annotation):
        return _instance(_of_type(value, dict, key), annotation, key)
    return value if annotation is Any else _of_type(value, annotation, key)


def _of_type(value: Any, wanted: type, key: str) -> Any:
    if wanted is float and type(value) is int:
        return float(value)
    if type(value) is not wanted:  # isinstance would take `true` for a whole number
        found = _TYPE_NAMES[type(value)] if isinstance(value, list | dict) else repr(value)
        hint = ' A key with a dot in it needs quotes, as in "cifar10.1".' if isinstance(value, dict) else ""
        raise BadKey(key, f"must be {_TYPE_NAMES[wanted]}, not {found}.{hint}")
    return value


def _instance(table: dict[str, Any], cls: Any, key: str) -> Any:
    known = {field.name: field for field in fields(cls) if not field.metadata.get("derived")}
    for name in table:
        if name not in known:
            raise BadKey(child(key, name), f"is not a known key. {suggestion(name, known)}")
    for name, field in known.items():
        if name not in table and field.default is MISSING and field.default_factory is MISSING:
            raise BadKey(child(key, name), "is missing. Add it.")
    return cls(**{name: converted(item, known[name].type, child(key, name)) for name, item in table.items()})
