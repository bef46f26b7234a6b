"""Where the time of a fit went, and which shortcuts it took."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fitkit._utils.names import abridged
from fitkit.display.text import count_of, encodable, format_duration, printable
from fitkit.outcome import Shortcut

PARTS = ("data", "step", "validation", "callbacks", "other")
WIDTH, BAR = 80, 30


@dataclass(frozen=True, repr=False)
class Explanation:
    """The account of a fit that `Model.explain` gives. Print it.

    Attributes:
        seconds: The time of `"data"`, `"step"`, `"validation"`, `"callbacks"` and `"other"`, which is mostly set-up.
        batches: The training batches that the fit ran.
        shortcuts: Each with its `name`, whether it `ran`, and a `note` on how, or on why not.
    """

    seconds: Mapping[str, float]
    batches: int
    shortcuts: Sequence[Shortcut]

    def __repr__(self) -> str:
        total = sum(self.seconds.values())
        lines = [
            f"The fit took {format_duration(total)} for {self.batches:,} training batch{'es' * (self.batches != 1)}.",
            "",
        ]
        for part, seconds in self.seconds.items():
            share = seconds / total
            lines.append(
                f"  {part:<12}{format_duration(seconds):>11}{share:>6.0%}  {'#' * round(share * BAR)}".rstrip()
            )
        lines.append("")
        for name, ran, note in self.shortcuts:
            start = f"  {name:<21}{'on' if ran else 'off':<5}"
            # A file and its line stay in one piece, so that an editor can follow them.
            reason, bracket, place = printable(note).partition(" (")
            parts = [*textwrap.wrap(reason, WIDTH - len(start)), *[f"({place}"] * bool(bracket)]
            lines.append(start + f"\n{' ' * len(start)}".join(parts))
        return encodable("\n".join(lines))


class SweepExplanation(str):
    """Text that says which fits of an experiment trained together, and why the others did not. Print it."""

    @classmethod
    def of(cls, by_variant: Mapping[str, Sequence[Shortcut]]) -> "SweepExplanation":
        fits = [(name, each) for name, own in by_variant.items() for each in own]
        lines = [f"{sum(each.ran for _, each in fits)} of {count_of(len(fits), 'fit')} trained together, in stacks."]
        for reason in dict.fromkeys(each.note for _, each in fits if not each.ran):
            names = [name for name, each in fits if each.note == reason]
            which = f" of {abridged(dict.fromkeys(names))}" * (len(by_variant) > 1)
            why, bracket, place = printable(f"{count_of(len(names), 'fit')}{which} ran alone: {reason}").partition(" (")
            lines += [*textwrap.wrap(why, WIDTH, subsequent_indent="  "), *[f"  ({place}"] * bool(bracket)]
        return cls(encodable("\n".join(lines)))

    __repr__ = str.__str__
