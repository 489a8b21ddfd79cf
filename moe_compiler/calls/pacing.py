"""Limits how often a block that keeps changing is analysed again, while letting it fuse once it has settled.

An analysis takes seconds. The first few changes get one at once. After that, the block must first stay as it is for
some calls, and for twice as many each time. A long run of calls that need no analysis restores the allowance. Only
calls are counted, never time.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..lowering.paths import ABSENT, Path, dotted

ALLOWANCE = 32  # what the analyses that run at once may cost together; most cost 1
WASTED = 8  # the cost of an analysis that gives no plan, or that a setting's new value has called for
MAX_PATIENCE = 1024  # the most calls that a block must stay the same before it is analysed
CALM = 128  # this many calls without a request for an analysis restore the allowance

SettingValues = Mapping[Path, Any]  # the numbers and strings that the fused statements read


@dataclass
class Request:
    """Records a block's latest request for an analysis."""

    settings: SettingValues
    call: int  # the block's count of calls at that time
    cost: int = 1
    refusals: int = 0  # how many times in a row it has been refused with these settings


@dataclass
class Pace:
    """Limits the analyses for one kind of call, among all the blocks that share their plans."""

    spent: int = 0
    patience: int = 1  # how many times a request is refused first, once the allowance is spent
    changing: str = "what its loop reads"
    requests: dict[int, Request] = field(default_factory=dict)  # by block

    @property
    def reason(self) -> str:
        """Why a call that was refused an analysis runs the original."""
        return f"{self.changing} keeps changing, so it is fused again only once that has settled"

    def admits(self, block: int, call: int, settings: SettingValues) -> bool:
        """Tell whether a block may be analysed in its call number `call`. If it then is, call `charge`.

        A block's first request costs nothing, since layers may differ, unless another is waiting with these settings.
        """
        if (request := self.requests.get(block)) is None:
            is_waiting = any(each.refusals and each.settings == settings for each in self.requests.values())
            self.requests[block] = Request(settings, call, int(is_waiting), int(is_waiting))
            return not is_waiting
        if all(call - each.call > CALM for each in self.requests.values()):
            self.spent, self.patience = 0, 1
        if changed := [path for path, value in settings.items() if _differs(value, request.settings.get(path, ABSENT))]:
            request.cost, request.refusals = WASTED, 0
            self.changing = f"`{name}`" if (name := dotted(changed[0])) else "a value that its loop is given"
        request.settings, request.call = settings, call
        if self.spent < ALLOWANCE or request.refusals >= self.patience:
            return True
        request.refusals += 1
        return False

    def charge(self, block: int, settings: SettingValues, is_declined: bool = False) -> None:
        """Record an analysis that `admits` has allowed, with the settings that its plan reads."""
        request = self.requests[block]
        if request.cost and self.spent >= ALLOWANCE:
            self.patience = min(2 * self.patience, MAX_PATIENCE)
        self.spent += WASTED if is_declined and request.cost else request.cost
        self.requests[block] = Request(settings, request.call)


def _differs(value: Any, earlier: Any) -> bool:
    return value is not earlier and earlier is not ABSENT and value != earlier
