"""What `diagnose` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...analysis.comparison import Comparison
from ...errors import LabkitError
from ..display import Card, either, named

_PARTS = {"routed": "the routed experts", "shared": "the shared expert", "both": "the routed and the shared experts"}


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """Tokens are numbered as the rows of x, with its leading dimensions flattened."""

    fault: str | None  # None if the output is right, "unknown", or a name
    error: Comparison  # the output against the nearest honest result
    residual: Comparison | None = None  # the output against the replay of the named fault
    part: str | None = None  # "routed", "shared" or "both"
    factor: float | None = None  # of a gain
    tokens: tuple[int, ...] = ()  # those that are wrong
    experts: tuple[int, ...] = ()  # those that are missing, or that the wrong tokens have in common
    channels: tuple[int, ...] = ()  # those that hold nearly all of the error
    stage: str | None = None  # the first bad one of `stages`, or "output" if only that is wrong
    flips: tuple[int, ...] = ()  # tokens that went to other experts over a near tie
    ties: tuple[int, ...] = ()  # the same over a tie, to float32's last bits
    caught: tuple[str, ...] = ()  # the faults that this input would have shown
    missed: tuple[str, ...] = ()  # those that this layer can have, and this input would not have shown
    _cause: str = ""
    _doubt: str = ""  # about something that was given beside a right output
    _facts: Mapping[str, str] = field(default_factory=dict)
    _fits: Mapping[str, float] = field(default_factory=dict)  # each replay's share of the limit; "" is no fault
    _limit: float = 0.0  # of the whole output
    _left_out: tuple[int, ...] = ()  # tokens that have no row in `error`
    _routing_unchecked: bool = False  # a hash layer's, which was given without the token ids

    @property
    def weak(self) -> bool:
        """Right, on an input that some fault would have passed too."""
        return self.fault is None and bool(self.missed or self._routing_unchecked)

    def __bool__(self) -> bool:
        """Whether the verdict is "Right": not if it is wrong, nor if it is doubtful."""
        return self.fault is None and not self._doubt

    def check(self) -> None:
        """Raise LabkitError with the verdict, unless that is "Right"."""
        if not self:
            raise LabkitError(repr(self))

    def __repr__(self) -> str:
        return self._card().text()

    def _repr_html_(self) -> str:
        return self._card().html()

    @property
    def _headline(self) -> str:
        if self.fault is None and self._doubt:
            return f"Doubtful: {self._doubt}."
        if self.fault is not None:
            return f"Wrong, {self.fault}: {self._cause}."
        right = f"Right, leaving out the non-finite {named('token', self._left_out)}" if self._left_out else "Right"
        unseen = [*self.missed, *["a wrong routing (it has no input_ids)"] * self._routing_unchecked]
        return f"{right}, but a weak pass: this input cannot show {either(unseen)}." if self.weak else f"{right}."

    def _card(self) -> Card:
        facts = [("in", _PARTS[self.part] if self.part else ""), *self._facts.items()]
        if self.fault is None:
            facts.append(("would catch", ", ".join(self.caught)))
        facts.append(("cannot show", ", ".join(self.missed)))
        mood = "bad" if self.fault else "doubtful" if self.weak or self._doubt else "good"
        return Card(self._headline, mood, facts)
