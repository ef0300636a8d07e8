"""The file in which a job is saved.

Format 2 is JSON: `{"format": 2, "job": ...}`. What JSON has no form for is an object whose key `$` names its
kind, such as `{"$": "path", "text": "/logs"}`. Each of Viceroy's classes has a kind of its own, which
`stored` gives it, so a file does not depend on where the class is defined. Its attributes are the fields, so
renaming one of those needs a new format.

Only a user's own class, which Viceroy cannot describe, is a pickle inside the JSON. Format 1 was one pickle.
"""

import base64
import importlib
import io
import json
import pickle
import re
from collections.abc import Callable
from pathlib import Path, PosixPath
from typing import Any, TypeVar

import cloudpickle

FORMAT = 2
_FORMAT_1 = b"Vviceroy job 1\n0"
_KINDS_IN_FORMAT_1 = {"Companion": "Sidecar"}  # Each other class has its own name there.
_KIND = "$"

T = TypeVar("T", bound=type)

_classes: dict[str, Any] = {}
_kinds: dict[type, str] = {}


def stored(kind: str) -> Callable[[T], T]:
    """Lets a job's file hold instances of the class, under a name that must never change."""

    def register(cls: T) -> T:
        _classes[kind], _kinds[cls] = cls, kind
        return cls

    return register


def dumps(job: object) -> bytes:
    """The contents of the job's file."""
    return json.dumps({"format": FORMAT, "job": _encode(job)}, indent=1).encode() + b"\n"


def loads(data: bytes) -> object:
    """Reads a file of any format so far. Raises ValueError, with the cause, if it cannot."""
    is_first = data.startswith(_FORMAT_1)
    if not is_first:
        if not (header := re.match(rb'\s*\{\s*"format"\s*:\s*(\d{1,9})\s*,\s*"job"', data)):
            raise ValueError("it is not a job that Viceroy saved")
        if int(header[1]) != FORMAT:
            raise ValueError(f"it has format {int(header[1])}, and this Viceroy reads formats up to {FORMAT}")
    try:
        return _from_format_1(data) if is_first else json.loads(data, object_hook=_decode)["job"]
    except Exception as error:  # A pickle of the user's own class can raise anything.
        raise ValueError(f"it cannot be read: {error}") from error


def _encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return list(map(_encode, value))
    if kind is dict and all(type(key) is str and key != _KIND for key in value):
        return {key: _encode(item) for key, item in value.items()}
    if kind is dict:
        return {_KIND: "dict", "items": [_encode(list(pair)) for pair in value.items()]}
    if kind is tuple:
        return {_KIND: "tuple", "items": _encode(list(value))}
    if kind is bytes:
        return {_KIND: "bytes", "base64": base64.b64encode(value).decode()}
    if kind is PosixPath:
        return {_KIND: "path", "text": str(value)}
    if kind in _kinds:
        fields = value._asdict() if hasattr(value, "_asdict") else value.__getstate__()
        return {_KIND: _kinds[kind], "fields": _encode(fields)}
    try:  # By name if it can be, so that a script's own class is the same class in its next run.
        data = pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        data = cloudpickle.dumps(value)
    return {_KIND: "pickle", "data": _encode(data)}


def _decode(item: dict[str, Any]) -> Any:
    """For an object whose contents are decoded already."""
    match kind := item.get(_KIND):
        case None:
            return item
        case "dict":
            return dict(item["items"])
        case "tuple":
            return tuple(item["items"])
        case "bytes":
            return base64.b64decode(item["base64"], validate=True)
        case "path":
            return Path(item["text"])
        case "pickle":
            return _Unpickler(io.BytesIO(item["data"])).load()
    if (cls := _class_of(kind)) is None:
        raise ValueError(f"this Viceroy does not know the kind {kind!r}")
    if issubclass(cls, tuple):
        return cls(**item["fields"])
    value = object.__new__(cls)
    getattr(value, "__setstate__", vars(value).update)(item["fields"])
    return value


def _class_of(kind: str) -> Any:
    if kind not in _classes:
        importlib.import_module("viceroy.job.kubernetes")  # The one module that the package does not load.
    return _classes.get(kind)


class _Unpickler(pickle.Unpickler):
    """Finds what a pickle names of Viceroy's, wherever that is defined today."""

    def find_class(self, module: str, name: str) -> Any:
        top, *parts = module.split(".")
        if top == "viceroy" and parts:
            if parts[0] == "job" and (cls := _class_of(_KINDS_IN_FORMAT_1.get(name, name.lstrip("_")))):
                return cls
            if (
                parts[0] in ("job", "actor")
                and name in importlib.import_module(f"viceroy.{parts[0]}").__all__
            ):
                module = f"viceroy.{parts[0]}"
        return super().find_class(module, name)


def _from_format_1(data: bytes) -> object:
    job = _Unpickler(io.BytesIO(data.removeprefix(_FORMAT_1))).load()
    if isinstance(job, _classes["WorkerJob"]):
        job.sidecar = vars(job).pop("companion")
    return job
