"""Compiles a program again for each of its schedules that differ from the chosen one in one decision."""

import hashlib
import lzma
from dataclasses import replace
from unittest import mock

import tensorkiln as tk
from tensorkiln.pipeline import building, compiling
from tensorkiln.pipeline.caching import open_caching
from tensorkiln.pipeline.work import list_work
from tensorkiln.schedule.choosing import alternatives

OPERATIONS_PER_BYTE = 20  # Roughly what a GPU does in the time that it moves one.


def lower(source, target, options):
    """The first arguments of `build_lowered`. No program with pins gets near the cache of whole programs."""

    def lower_only(request, *_):
        with mock.patch.object(building, "build_lowered") as stand_in:
            building.build(request, None, None, None, None)
        found.extend(stand_in.call_args.args[:4])
        return b"", None

    found = []
    with mock.patch.multiple(compiling, find_or_build=lower_only, Executable=mock.DEFAULT):
        tk.compile(source, target, cache=False, **options)
    return found


def heaviest_first(plan):
    weights = {}
    for (fingerprint, _), (_, traffic, operations) in zip(plan.launch_numbers, list_work(plan), strict=True):
        is_known = isinstance(operations, int) and isinstance(traffic, int)
        weights[fingerprint] = traffic + operations / OPERATIONS_PER_BYTE if is_known else 0
    return sorted(plan.kernels(), key=lambda kernel: -weights[kernel.fingerprint])


def schedules(source, target, options, most, most_kernels):
    """Each one's description and file, after those of the chosen one."""
    _, _, user, selection = arguments = lower(source, target, options)
    (gpu,), plain_job, pinned = selection.targets, user.job, {}
    user.job = lambda kernel, on: replace(plain_job(kernel, on), pins=pinned.get(kernel.fingerprint, ()))

    def build():
        with open_caching(True, None, selection.compiled, user.options, False, False) as caching:
            return tk.Executable(building.build_lowered(*arguments, caching)).to_bytes()

    with mock.patch.object(building, "_list_jobs", wraps=building._list_jobs) as listing:
        yield {}, build()
    for kernel in heaviest_first(listing.call_args.args[0][gpu].plans[0])[:most_kernels]:
        decisions = plain_job(kernel, gpu).lower().decisions
        for pins in alternatives(decisions, most):
            number = next(n for n, x in enumerate(decisions) if x[:2] == pins[0][:2])
            subject, _, costs, chosen = decisions[number]
            choice, cost = next(x for x in costs.items() if str(x[0]) == pins[0].choice)
            facts = {
                "decision": f"{kernel.name}, decision {number}: {subject}",
                "choice": str(choice),
                "cost": cost,
                "default_choice": str(chosen),
                "default_cost": costs[chosen],
            }
            pinned = {kernel.fingerprint: pins}
            try:
                yield facts, build()
            except Exception as error:
                yield facts | {"failure": f"{type(error).__name__}: {str(error)[:400]}"}, b""


def write_candidates(path, *arguments):
    """They are compressed as one, so what they share is stored once. Returns their list."""
    listed, files, size = [], [], 0
    for facts, data in schedules(*arguments):
        if not data or data not in files:
            stamp = hashlib.sha256(data).hexdigest()[:16]
            listed.append(facts | {"file": path.name, "span": [size, size + len(data)], "stamp": stamp})
            files.append(data)
            size += len(data)
    if len(listed) < 2:
        return []
    path.write_bytes(lzma.compress(b"".join(files)))
    return listed
