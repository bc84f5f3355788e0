"""What is known of one kernel on one machine. docs/cache-format.md fixes its form in the cache."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorkiln.schedule.choosing import Pin, Pins


class Win(NamedTuple):
    pin: Pin
    default: str
    before: float
    after: float


@dataclass
class Record:
    seconds: float | None = None  # Of a launch with the default choices.
    settled: int = 0  # So many decisions were raced, and a later compile goes on from there.
    is_finished: bool = False
    wins: list[Win] = field(default_factory=list)

    @property
    def pins(self) -> Pins:
        return tuple(win.pin for win in self.wins)

    def to_json(self) -> dict[str, Any]:
        wins = [[*pin, *rest] for pin, *rest in self.wins]
        return {"seconds": self.seconds, "settled": self.settled, "finished": self.is_finished, "wins": wins}


def read_record(data: dict[str, Any]) -> Record:
    """Another release may have written it, so what makes no sense is left out, to be raced again."""
    match data:
        case {"seconds": float(seconds), "settled": int(settled), "finished": bool(done), "wins": list(wins)}:
            if 0 < seconds < math.inf and settled >= 0:
                sound = list(filter(None, map(_read_win, wins)))
                is_whole = len(sound) == len(wins)
                return Record(seconds, settled, done, sound) if is_whole else Record(seconds, wins=sound)
    return Record()


def _read_win(data: object) -> Win | None:
    match data:
        case [str(subject), int(repeat), str(choice), str(default), float(before), float(after)] if after > 0:
            return Win(Pin(subject, repeat, choice), default, before, after)
    return None
