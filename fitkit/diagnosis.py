"""Reading a run's loss curves in words."""

import math
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

Points = list[tuple[int, float]]
FEWEST_VALIDATIONS = 6
NOISE_MULTIPLE = 3.0  # a change counts once it is this many times its own noise,
SMALLEST_CHANGE = 0.02  # and this share of the loss


class DataFacts(TypedDict, total=False):
    """`unscaled` says in words which numbers are large. `constant_loss` is on the validation data."""

    unscaled: str
    constant_loss: float
    is_regression: bool


@dataclass(frozen=True)
class Diagnosis:
    """What `history.diagnose()` found. It prints as its message.

    Attributes:
        verdict: `"overfitting"`, `"improving"`, `"plateau"`, `"diverged"` or `"unclear"`.
        message: The finding with its numbers, and one thing to try next.
    """

    verdict: str
    message: str

    def __str__(self) -> str:
        return self.message

    __repr__ = __str__


def diagnose(train: Points, val: Points, epochs: int, stop_reason: str | None, is_comparable: bool) -> Diagnosis:
    """`is_comparable` says that training loss was measured as validation loss is, without dropout."""
    if divergence := _divergence(train, val, epochs, stop_reason):
        return Diagnosis("diverged", f"Diverged: {divergence}. Try a learning rate ten times smaller.")
    if not val:
        return Diagnosis("unclear", "Unclear: there is no validation loss to judge by. Try fit(train, val=0.2).")
    if len(val) < FEWEST_VALIDATIONS:
        found = f"{len(val)} validations are too few to show a trend, which takes {FEWEST_VALIDATIONS}"
        return Diagnosis("unclear", f"Unclear: {found}. Try more epochs.")

    losses = np.array([value for _, value in val])
    width = max(2, len(losses) // 10)
    smooth = np.convolve(losses, np.ones(width) / width, mode="valid")
    noise = _noise(losses)
    # Near zero, a share of the loss is no yardstick: use a share of the way it has come.
    material = SMALLEST_CHANGE * max(abs(smooth.min()), 0.05 * np.ptp(losses))
    best_epoch, best = val[int(losses.argmin())]
    last_epoch, last = val[-1]

    if smooth[-1] - smooth.min() > max(material, NOISE_MULTIPLE * noise * math.sqrt(2 / width)):
        since_best = [value for epoch, value in train if epoch >= best_epoch]
        rise = f"validation loss rose from its best, {best:.4g} at epoch {best_epoch}, to {last:.4g}"
        if len(since_best) < 2 or np.mean(since_best[1:][-width:]) >= since_best[0]:
            return Diagnosis("unclear", f"Unclear: {rise}, and training loss did not fall. Try a smaller lr.")
        advice = "more weight decay or dropout" if stop_reason == "early_stopping" else "EarlyStopping()"
        return Diagnosis(
            "overfitting",
            f"Overfitting after epoch {best_epoch}: {rise}, while training loss fell from "
            f"{since_best[0]:.4g} to {since_best[-1]:.4g}; {100 * (epochs - best_epoch) // epochs}% of the epochs "
            f"came after the best. Try {advice}.",
        )

    recent = losses[-max(4, len(losses) // 3) :]
    first_epoch, first = val[-len(recent)]
    fall = -np.polyfit(np.linspace(0, 1, len(recent)), recent, 1)[0]
    doubt = NOISE_MULTIPLE * noise * math.sqrt(12 / len(recent))
    span = f"from {first:.4g} at epoch {first_epoch} to {last:.4g} at epoch {last_epoch}"
    if fall > max(material, doubt):
        return Diagnosis("improving", f"Still improving: validation loss fell {span}. Try more epochs.")
    if doubt > 5 * material or abs(fall) > 2 * material:
        found = f"validation loss jumps by about {noise:.2g} between epochs, which hides any trend"
        return Diagnosis("unclear", f"Unclear: {found}. Try more validation rows.")
    return Diagnosis("plateau", f"Levelled off: validation loss went {span}{_next_step(train, last, is_comparable)}.")


def with_facts(found: Diagnosis, facts: DataFacts, val_loss: float | None) -> Diagnosis:
    """Curves look alike whether or not the model is of any use, and unscaled data makes their advice wrong."""
    finding, _, advice = found.message.rpartition(" Try ")
    constant = facts.get("constant_loss")
    if constant is not None and val_loss is not None and val_loss > constant + SMALLEST_CHANGE * abs(constant):
        guess = "the mean of the targets" if facts.get("is_regression") else "each class at its usual rate"
        finding += f" Always predicting {guess} would do better, with a loss of {constant:.4g} against {val_loss:.4g}."
    if "unscaled" in facts:
        finding += f" The data is not scaled: {facts['unscaled']}."
        then = f" Then try {advice}" if found.verdict == "overfitting" or val_loss is None else ""
        advice = f"Model(net, preprocess=True), which standardizes it.{then}"
    return Diagnosis(found.verdict, f"{finding} Try {advice}")


def _divergence(train: Points, val: Points, epochs: int, stop_reason: str | None) -> str | None:
    if stop_reason == "diverged":
        return f"training stopped being finite in epoch {epochs + 1}"
    for name, points in (("training", train), ("validation", val)):
        if epoch := next((epoch for epoch, value in points if not math.isfinite(value)), None):
            return f"{name} loss was not finite at epoch {epoch}"
    if train and train[0][1] > 0 and train[-1][1] > 10 * train[0][1]:
        return f"training loss grew from {train[0][1]:.4g} to {train[-1][1]:.4g} by epoch {train[-1][0]}"
    return None


def _noise(losses: NDArray[np.float64]) -> float:
    """The scatter around a smooth curve. The steep start of a run would pass for scatter, so is left out."""
    bends = np.diff(losses[len(losses) // 4 :], n=2)
    doubt_of_few = 1 + 3 / len(bends)
    return float(np.sqrt(np.mean(bends**2) / 6) * doubt_of_few)


def _next_step(train: Points, val_loss: float, is_comparable: bool) -> str:
    if train and train[-1][1] > 0.9 * train[0][1] > 0:
        return ", and training loss has hardly come down. Try the learning rate that model.find_lr suggests"
    if not train or not is_comparable:
        return ". Try fit(eval_train=True), for a training loss that compares with it"
    gap = f", with training loss at {train[-1][1]:.4g}"
    return f"{gap}. Try {'more regularization' if train[-1][1] < val_loss - 0.2 * abs(val_loss) else 'a larger model'}"
