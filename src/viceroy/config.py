"""Process-wide settings: overrides, then the environment, then the defaults."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from viceroy.compat.settings import INTERNAL_KEYS, ChannelTransport, Encoding

__all__ = [
    "Encoding",
    "clear_runtime_config",
    "configure",
    "configured",
    "get_global_config",
    "get_runtime_config",
    "parametrize_config",
    "parametrize_config_pointwise",
]


class _Duration(str):
    """Marks a default as a duration, which is written as text."""


_DEFAULTS: dict[str, Any] = {
    "enable_log_forwarding": False,
    "enable_file_capture": False,
    "tail_log_lines": 0,
    "host_spawn_ready_timeout": _Duration("30s"),
    "message_delivery_timeout": _Duration("30s"),
    "mesh_proc_spawn_max_idle": _Duration("30s"),
    "mesh_attach_config_timeout": _Duration("1m"),
    "get_proc_state_max_idle": _Duration("1m"),
    "stop_actor_timeout": _Duration("10s"),
    "process_exit_timeout": _Duration("10s"),
    "cleanup_timeout": _Duration("3s"),
    "codec_max_frame_length": 10 << 30,
    "send_queue_limit": 4 << 30,
    "preload_torch": True,
    "rdma_transport": "",
    "rdma_bulk": "auto",
    "rdma_host": "",
    "rdma_allow_tcp_fallback": True,
    "rdma_disable_ibverbs": False,
    "rdma_max_chunk_size_mb": 64,
    "rdma_tcp_fallback_parallelism": 0,
    # The rest are accepted, so that Monarch's programs run, and steer nothing here.
    "default_transport": ChannelTransport.Unix,
    "default_encoding": Encoding.Multipart,
    "prefix_with_rank": True,
    "actor_spawn_max_idle": _Duration("30s"),
    "supervision_watchdog_timeout": _Duration("2m"),
    "mesh_orphan_timeout": _Duration("1m"),
    "mesh_terminate_timeout": _Duration("10s"),
    "message_ack_time_interval": _Duration("500ms"),
}

_CLEANUP_SECONDS = 600.0
_SECOND = 10**9
_UNITS = {
    "ns nsec": 1,
    "us usec": 10**3,
    "ms msec millis": 10**6,
    "s sec secs second seconds": _SECOND,
    "m min mins minute minutes": 60 * _SECOND,
    "h hr hrs hour hours": 3600 * _SECOND,
    "d day days": 86400 * _SECOND,
}
_NANOSECONDS = {name: size for names, size in _UNITS.items() for name in names.split()}

_overrides: dict[str, Any] = {}


@functools.lru_cache(maxsize=64)
def _parse_duration(text: str) -> int | None:
    terms = re.findall(r"(\d+)\s*([a-z]+)", text)
    if not re.fullmatch(r"\s*(\d+\s*[a-z]+\s*)+", text) or any(unit not in _NANOSECONDS for _, unit in terms):
        return None
    return sum(int(count) * _NANOSECONDS[unit] for count, unit in terms)


def _checked(key: str, value: Any) -> Any:
    if key not in _DEFAULTS:
        if key in INTERNAL_KEYS.split():
            return value
        raise ValueError(f"invalid configuration key: `{key}`")
    default = _DEFAULTS[key]
    if isinstance(default, _Duration):
        rest = _parse_duration(value) if isinstance(value, str) else None
        if rest is None:
            raise TypeError(f"invalid value {value!r} for `{key}`: expected a duration such as '30s'")
        terms = []
        for names, size in reversed(_UNITS.items()):
            count, rest = divmod(rest, size)
            if count:
                terms.append(f"{count}{names.split()[0]}")
        return " ".join(terms) or "0s"
    if key == "default_transport" and isinstance(value, str):
        return value
    if type(value) is not type(default) or (isinstance(value, int) and value < 0):
        raise TypeError(f"invalid value {value!r} for `{key}`: expected one like {default!r}")
    return value


def _variable(key: str) -> str | None:
    return os.environ.get(f"HYPERACTOR_{key.upper()}") or os.environ.get(f"HYPERACTOR_MESH_{key.upper()}")


def variables_for_procs() -> dict[str, str]:
    """The settings in this process's environment, apart from `rdma_host`, which is one machine's address."""
    found = {f"HYPERACTOR_{key.upper()}": _variable(key) for key in _DEFAULTS if key != "rdma_host"}
    found |= {name: os.environ.get(name) for name in ("VICEROY_TRANSPORT", "VICEROY_STREAMS")}
    return {name: text for name, text in found.items() if text}


def _from_environment(key: str) -> Any:
    default, text = _DEFAULTS[key], _variable(key)
    if not text or isinstance(default, enum.Enum):
        return str(default) if isinstance(default, str) else default
    if isinstance(default, bool):
        return _checked(key, {"1": True, "true": True, "0": False, "false": False}.get(text.lower(), text))
    return _checked(key, int(text) if isinstance(default, int) and text.isdigit() else text)


def get(key: str) -> Any:
    """The value in force of one setting."""
    return _overrides[key] if key in _overrides else _from_environment(key)


def seconds(key: str) -> float:
    """The value in force of a duration, in seconds."""
    return (_parse_duration(get(key)) or 0) / _SECOND


def is_set(key: str) -> bool:
    """Whether the user has chosen its value."""
    return key in _overrides or bool(_variable(key))


def cleanup_seconds(key: str) -> float:
    """How long that limit gives a cleanup that has begun. Monarch's defaults are too short to save in."""
    return seconds(key) if is_set(key) else max(_CLEANUP_SECONDS, seconds("cleanup_timeout"))


def configure(**settings: Any) -> None:
    """Adds overrides. Procs take the settings that are in force when they are spawned."""
    _overrides.update({key: _checked(key, value) for key, value in settings.items()})


def get_global_config() -> dict[str, Any]:
    """The value in force of every setting."""
    return {key: get(key) for key in _DEFAULTS} | _overrides


def get_runtime_config() -> dict[str, Any]:
    """Only what `configure` has set."""
    return dict(_overrides)


def clear_runtime_config() -> None:
    """Forgets what `configure` has set."""
    _overrides.clear()


@contextlib.contextmanager
def configured(**settings: Any) -> Iterator[dict[str, Any]]:
    """Applies overrides for the length of a block."""
    before = get_runtime_config()
    configure(**settings)
    try:
        yield get_global_config()
    finally:
        _overrides.clear()
        _overrides.update(before)


_Test = Callable[..., Any]


def _parametrize(keys: Iterable[str], rows: Iterable[tuple[Any, ...]]) -> Callable[[_Test], _Test]:
    import inspect

    import pytest

    cases = [dict(zip(keys, row, strict=True)) for row in rows]

    def decorate(test: _Test) -> _Test:
        def run(*args: Any, _settings: dict[str, Any], **kwargs: Any) -> Any:
            with configured(**_settings):
                return test(*args, **kwargs)

        async def run_async(*args: Any, _settings: dict[str, Any], **kwargs: Any) -> Any:
            with configured(**_settings):
                return await test(*args, **kwargs)

        wrapper: Any = functools.wraps(test)(run_async if inspect.iscoroutinefunction(test) else run)
        extra = inspect.Parameter("_settings", inspect.Parameter.KEYWORD_ONLY)
        wrapper.__signature__ = inspect.Signature([*inspect.signature(test).parameters.values(), extra])
        ids = ["-".join(f"{key}={value}" for key, value in case.items()) for case in cases]
        marked: _Test = pytest.mark.parametrize("_settings", cases, ids=ids)(wrapper)
        return marked

    return decorate


def parametrize_config(**values: Iterable[Any]) -> Callable[[_Test], _Test]:
    """Repeats a pytest test under every combination of the settings."""
    return _parametrize(values, itertools.product(*values.values()))


def parametrize_config_pointwise(**values: Iterable[Any]) -> Callable[[_Test], _Test]:
    """Repeats a pytest test under the first of each setting's values, then the second, and so on."""
    return _parametrize(values, zip(*values.values(), strict=True))
