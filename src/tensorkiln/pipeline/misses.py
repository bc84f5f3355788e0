"""Says why a kernel was not in the cache."""

from __future__ import annotations

from tensorkiln.cache.entry import Key
from tensorkiln.cache.layers import Cache


def explain_miss(cache: Cache, key: Key) -> str:
    if key.name in cache.damaged:
        return "its entry was damaged"
    if cache.remote and key.name in cache.remote.refused:
        return "its remote entry was damaged or signed with another key"
    reason = _compare(key, cache.relatives(key))
    return reason + (
        "; the remote cache could not be read" if cache.remote and cache.remote.is_down() else ""
    )


def _compare(key: Key, relatives: list[Key]) -> str:
    others = [other for other in relatives if other.name != key.name and "kernel" in other.parts]
    if not others:
        return "the cache has no kernel like it: it is new, or was evicted"
    nearest = min(others, key=lambda other: _distance(key, other))
    if changed := _changed_lines(key, nearest):
        ours, theirs = changed[0]
        return f"its sizes or constants are new: it has `{ours}` where a cached kernel has `{theirs}`"
    names = _changed_parts(key, nearest)
    if "target" in names:
        return f"it is cached for {nearest.parts.get('target')}, but not for this target"
    return "it is cached, but " + ", and ".join(
        "by another version of tensorkiln"
        if name == "compiler"
        else "with other linked code"
        if name == "objects"
        else "tuned otherwise"
        if name == "choices"
        else f"with {name} {nearest.parts.get(name)} rather than {key.parts.get(name)}"
        for name in names
    )


def _distance(key: Key, other: Key) -> tuple[int, bool, int]:
    parts = _changed_parts(key, other)
    return len(_changed_lines(key, other)), "target" in parts, len(parts)


def _changed_parts(key: Key, other: Key) -> list[str]:
    return [name for name in key.parts | other.parts if key.parts.get(name) != other.parts.get(name)]


def _changed_lines(key: Key, other: Key) -> list[tuple[str, str]]:
    pairs = zip(key.parts["kernel"].splitlines(), other.parts["kernel"].splitlines(), strict=False)
    return [(ours.strip(), theirs.strip()) for ours, theirs in pairs if ours != theirs]
