"""A limit as the user spells it, and the one place where it is turned into bytes."""

import math
import numbers
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

SPELLINGS = 'Give bytes as an int, a size such as "1.5GiB", a share such as "40%", or "min".'

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}


class ByteLimit(NamedTuple):
    """A limit for one call.

    The call takes the fastest plan within `target`. If there is none, it takes the smallest plan,
    and is refused if that plan is larger than `most`.
    """

    target: int
    most: float


@dataclass(eq=False)
class Limit:
    """A number of bytes, or a share of what eager needs. A limit with neither stands for "min"."""

    nbytes: int | None = None
    share: Fraction | None = None
    largest_eager: int = 0
    """Eager's bytes for the largest call that has been admitted under this limit."""
    is_soft: bool = False
    """Whether a call that cannot meet `nbytes` takes its smallest plan, and is not refused."""
    resident: int = 0
    """The bytes of a `train_step`'s parameters and optimizer state. The user's limit counts them,
    so they have been taken off `nbytes`, and off all that this object returns."""

    @property
    def is_min(self) -> bool:
        return self.nbytes is None and self.share is None

    @property
    def largest(self) -> int:
        """The most bytes that a share has come to so far."""
        return self.share_of(self.largest_eager) if self.largest_eager else 0

    def share_of(self, eager: float) -> int:
        return int((self.share or 0) * (int(eager) + self.resident)) - self.resident

    def beside(self, resident: int) -> "Limit":
        """Returns what is left of the limit for a call, if it counts `resident` bytes as well."""
        nbytes = None if self.nbytes is None else self.nbytes - resident
        return Limit(nbytes, self.share, resident=resident)

    def at(self, eager: float) -> ByteLimit:
        """Returns the limit for a call that takes `eager` bytes without tracesplit.

        A small call may be unable to meet a share, since its gradients do not shrink with it. The
        user has had the memory for the largest call so far, so the small one may take that much.
        """
        if self.share is not None:
            target = self.share_of(eager)
            return ByteLimit(target, max(target, self.largest) if self.largest_eager else target)
        if self.nbytes is None:
            return ByteLimit(0, math.inf)
        return ByteLimit(self.nbytes, math.inf if self.is_soft else self.nbytes)

    def admit(self, eager: int) -> None:
        self.largest_eager = max(self.largest_eager, eager)


def parse_limit(option: str, given: Any) -> Limit | None:
    if given is None:
        return None
    if isinstance(given, float):
        raise TypeError(f"{option}={given!r} could mean bytes or a share. {SPELLINGS}")
    if isinstance(given, bool) or not isinstance(given, numbers.Integral | str):
        raise TypeError(f"{option}={given!r} is not a limit. {SPELLINGS}")
    limit = _from_text(option, given) if isinstance(given, str) else Limit(int(given))
    amount = limit.nbytes or limit.share or 0
    if not limit.is_min and (amount < 0 or (amount == 0 and option == "budget")):
        raise ValueError(f"{option}={given!r} must be positive.")
    return limit


def _from_text(option: str, given: str) -> Limit:
    text = given.strip().lower()
    if text == "min":
        return Limit()
    match = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*(%|[a-z]*)", text)
    if match and match[2] == "%":
        return Limit(share=Fraction(match[1]) / 100)
    if match and match[2] in _UNITS and (match[2] or "." not in match[1]):
        return Limit(int(Fraction(match[1]) * _UNITS[match[2]]))
    problem = "has a comma, which is ambiguous" if "," in text else "is not a limit"
    raise ValueError(f"{option}={given!r} {problem}. {SPELLINGS}")


def format_bytes(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(nbytes) < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"
