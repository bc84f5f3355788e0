"""Spends the budget: on the kernels that take most time first, and in each on one decision after another."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing, suppress
from dataclasses import replace
from time import monotonic

from tensorkiln.base.report import Winner
from tensorkiln.base.targets import RANKED_TARGETS, Target
from tensorkiln.ir.index import estimate
from tensorkiln.ir.work import count_work
from tensorkiln.pipeline.caching import NoCaching
from tensorkiln.pipeline.jobs import Job
from tensorkiln.pipeline.lowering import FamilyPlans
from tensorkiln.pipeline.parallel import run_jobs
from tensorkiln.pipeline.tuning.races import race
from tensorkiln.pipeline.tuning.records import Win, read_record
from tensorkiln.pipeline.tuning.trials import Entrant, Trial, Use, can_be_timed, uses_in
from tensorkiln.runtime.cpu import this_machine
from tensorkiln.schedule.choosing import Decision

# Which of a decision's losers are tried. Those next in cost are much alike, so the steps grow.
_RANKS = (0, 1, 2, 4, 8, 16)
_SURVEY_SHARE = 1 / 3  # Of the budget, at most, goes into learning which kernels take the time.
_NEGLECTED_SHARE = 0.03  # Of a call's time, in its lightest kernels.
_LEAST_SECONDS = 5e-6  # In a call. Calling costs as much as tuning could save on less.
_OPERATIONS_PER_BYTE = 8


def tune(
    jobs: Mapping[Target, list[Job]],
    plans: Mapping[Target, FamilyPlans],
    seconds: float,
    caching: NoCaching,
    executor: Executor | None,
    progress: Callable[[str, int, int], None] | None,
) -> dict[Target, list[Job]]:
    """The same jobs, with winners pinned in those of the variant that this machine's CPU would run."""
    here = (x for x in RANKED_TARGETS.values() if this_machine().runs(x))
    target = next((x for x in here if x in jobs), None)
    if target is None:
        return dict(jobs)
    own, prepared = plans[target]
    uses: dict[str, Use] = {}
    for fingerprint, use in (x for plan in (own[:-1] if prepared else own) for x in uses_in(plan.steps)):
        earlier = uses[fingerprint].launches if fingerprint in uses else 0
        uses[fingerprint] = use._replace(launches=earlier + use.launches)
    timed = (job for job in jobs[target] if job.kernel.fingerprint in uses and can_be_timed(job))
    searches = [_Search(job, uses[job.kernel.fingerprint], caching) for job in timed]
    is_finished = False
    with suppress(_OutOfTimeError):
        is_finished = _spend(_Budget(0 if caching.fails_on_miss else seconds, progress), searches, executor)
    winners = [
        Winner(x.default.kernel.name, pin.subject, default, pin.choice, before, after)
        for x in searches
        for pin, default, before, after in x.record.wins
    ]
    caching.note_tuning(winners, is_finished)
    tuned = {x.default: x.best() for x in searches}
    return {target: [tuned.get(job, job) for job in listed] for target, listed in jobs.items()}


def _spend(budget: _Budget, searches: Sequence[_Search], executor: Executor | None) -> bool:
    """Returns whether nothing is left for a later compile to try."""
    unknown = sorted((x for x in searches if x.record.seconds is None), key=_Search.work, reverse=True)
    for search in unknown:
        with suppress(MemoryError):  # The program may be meant for a larger machine.
            search.time_default(budget)
        if budget.spent() > budget.seconds * _SURVEY_SHARE:
            break
    is_finished = all(search.record.seconds is not None for search in unknown)
    left = whole = sum(map(_Search.seconds, searches))
    for search in sorted(searches, key=_Search.seconds, reverse=True):
        if left < whole * _NEGLECTED_SHARE or search.seconds() < _LEAST_SECONDS:
            break
        left -= search.seconds()
        if not search.record.is_finished:
            with suppress(MemoryError):
                search.improve(budget, executor)
            is_finished &= search.record.is_finished
    return is_finished


class _OutOfTimeError(Exception):
    pass


class _Budget:
    def __init__(self, seconds: float, progress: Callable[[str, int, int], None] | None) -> None:
        self.seconds, self._progress = seconds, progress
        self._start, self._told = monotonic(), -1

    def spent(self) -> float:
        return monotonic() - self._start

    def check(self) -> None:
        if (spent := self.spent()) >= self.seconds:
            raise _OutOfTimeError
        if self._progress and int(spent) > self._told:
            self._told = int(spent)
            self._progress("tuning", self._told, math.ceil(self.seconds))


class _Search:
    """For one kernel's winners. Each step is stored at once, so that an interrupted search loses little."""

    def __init__(self, job: Job, use: Use, caching: NoCaching) -> None:
        self.default, self._use, self._caching = job, use, caching
        self.record = read_record(caching.find_tuning(job))
        if self.record.wins and self._drop_unused_wins(self.best().lower().decisions):
            self.record.settled, self.record.is_finished = 0, False  # Another release decided otherwise.

    def _drop_unused_wins(self, decisions: Sequence[Decision]) -> bool:
        """Returns whether there were any."""
        wins, taken = self.record.wins, {decision.pin(decision.chosen) for decision in decisions}
        self.record.wins = [win for win in wins if win.pin in taken]
        return self.record.wins != wins

    def best(self) -> Job:
        return replace(self.default, pins=self.record.pins)

    def work(self) -> float:
        nbytes, operations = map(estimate, count_work(self.default.kernel, ()))
        return self._use.launches * (nbytes + operations / _OPERATIONS_PER_BYTE)

    def seconds(self) -> float:
        return self._use.launches * (self.record.seconds or 0)

    def time_default(self, budget: _Budget) -> None:
        budget.check()
        trial = Trial(self.default, self._use)
        entrant = trial.enter(self.default, self.default.run())
        first = trial.turn(entrant)
        self.record.seconds = min(first, trial.turn(entrant)) if budget.spent() < budget.seconds else first
        self._keep()

    def improve(self, budget: _Budget, executor: Executor | None) -> None:
        """A choice changes only the decisions after it, so one pass in their order meets them all."""
        budget.check()
        record, job, trial = self.record, self.best(), Trial(self.default, self._use)
        holder, decisions = trial.enter(job, job.run()), job.lower().decisions

        def turn(entrant: Entrant) -> float:
            budget.check()
            return trial.turn(entrant)

        while record.settled < len(decisions):
            budget.check()
            decision = decisions[record.settled]
            losers = (choice for rank, choice in enumerate(decision.losers()) if rank in _RANKS)
            others = [replace(job, pins=(*record.pins, decision.pin(choice))) for choice in losers]
            with closing(run_jobs(others, executor, lambda: None)) as results:
                codes = dict(results)
            challengers = []
            for other in (x for x in others if codes[x] != holder.code):
                budget.check()
                challengers.append(trial.enter(other, codes[other]))
            if won := race(holder, challengers, turn):
                holder, before, after = won
                record.wins.append(Win(holder.job.pins[-1], str(decision.chosen), before, after))
                decisions = holder.job.lower().decisions
                self._drop_unused_wins(decisions)
            record.settled += 1
            self._keep()
        record.is_finished = True
        self._keep()

    def _keep(self) -> None:
        self._caching.keep_tuning(self.default, self.record.to_json())
