"""The cache's settings, from arguments and the environment."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorkiln.base.errors import CompileError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}
_SHORTEST_KEY = 16
_LONGEST_TIMEOUT = 86400
_TUNING_SECONDS = 60


@dataclass(frozen=True)
class Limits:
    size: int = 2 * 10**9
    entries: int = 100_000


@dataclass(frozen=True)
class RemoteCache:
    """A cache that machines share. What is left as None comes from the environment."""

    url: str | os.PathLike[str] = field(repr=False)  # It may hold a password.
    key: str | bytes | None = field(default=None, repr=False, kw_only=True)
    read_only: bool | None = field(default=None, kw_only=True)
    timeout: float | None = field(default=None, kw_only=True)
    options: Mapping[str, str] = field(default_factory=dict, repr=False, kw_only=True)  # For S3.


@dataclass(frozen=True, repr=False)
class RemoteSettings:
    """A `RemoteCache` with nothing left open."""

    url: str
    key: bytes
    read_only: bool
    timeout: float
    options: Mapping[str, str]


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def is_switched_on(name: str) -> bool:
    text = _variable(name).lower()
    if text not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise CompileError(f"{name} must be 1 or 0, but is {text!r}")
    return text in ("1", "true", "yes", "on")


def parse_size(text: str, name: str) -> int:
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) *((?:[kmgt]i?)?)b?", text.strip().lower())
    if match is None:
        raise CompileError(f"{name} must be a size such as 500MB or 2GiB, but is {text!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def whole_number(name: str, default: int) -> int:
    text = _variable(name)
    if text and not re.fullmatch(r"[0-9]{1,18}", text):
        raise CompileError(f"{name} must be a whole number, but is {text!r}")
    return int(text or default)


def read_limits() -> Limits:
    size = _variable("TENSORKILN_CACHE_MAX_SIZE")
    return Limits(
        parse_size(size, "TENSORKILN_CACHE_MAX_SIZE") if size else Limits.size,
        whole_number("TENSORKILN_CACHE_MAX_ENTRIES", Limits.entries),
    )


def read_tuning(tune: object, seconds: float | None) -> float | None:
    """The seconds that tuning may take, or None if it is off."""
    if tune is None:
        tune = seconds is not None or is_switched_on("TENSORKILN_TUNE")
    if not isinstance(tune, bool):
        raise CompileError(f"tune must be True or False, but is {tune!r}; tune_seconds sets the budget")
    if not tune:
        return None
    value = (_variable("TENSORKILN_TUNE_SECONDS") or _TUNING_SECONDS) if seconds is None else seconds
    if isinstance(value, bool) or not 0 <= _number(value) < math.inf:
        raise CompileError(f"the seconds for tuning must be a finite number of at least 0, but are {value!r}")
    return _number(value)


def _number(value: float | str) -> float:
    try:
        return float(value)
    except (OverflowError, TypeError, ValueError):
        return math.nan


def read_remote(remote: RemoteCache | str | os.PathLike[str] | None) -> RemoteSettings | None:
    """None stands for the environment's remote cache, and an empty URL for none."""
    if remote is None:
        remote = _variable("TENSORKILN_REMOTE_CACHE")
    if not isinstance(remote, RemoteCache):
        remote = RemoteCache(remote)
    if not isinstance(remote.url, str | os.PathLike):
        raise CompileError(f"remote_cache must be a URL or a RemoteCache, not a {type(remote.url).__name__}")
    if not remote.url:
        return None
    key = _variable("TENSORKILN_REMOTE_CACHE_KEY") if remote.key is None else remote.key
    if not isinstance(key, str | bytes) or len(key) < _SHORTEST_KEY:
        raise CompileError(
            f"a remote cache holds machine code, so it needs a secret key of at least {_SHORTEST_KEY} "
            "characters: set TENSORKILN_REMOTE_CACHE_KEY to the same value on every machine"
        )
    read_only = remote.read_only
    if read_only is None:
        read_only = is_switched_on("TENSORKILN_REMOTE_CACHE_READ_ONLY")
    return RemoteSettings(
        os.fsdecode(remote.url), os.fsencode(key), read_only, _timeout(remote.timeout), dict(remote.options)
    )


def _timeout(given: float | None) -> float:
    value = (_variable("TENSORKILN_REMOTE_CACHE_TIMEOUT") or 5) if given is None else given
    seconds = _number(value)
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise CompileError(
            f"the remote cache's time-out must be above 0 and at most {_LONGEST_TIMEOUT} seconds, "
            f"but is {value!r}"
        )
    return seconds
