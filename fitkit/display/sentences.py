"""The lines that open and close a fit's display."""

import torch
from torch import nn

from fitkit._utils.layers import half_precision_dtypes
from fitkit._utils.names import abridged
from fitkit.display.text import count_of, format_duration, format_value
from fitkit.engine.fit_state import FitState
from fitkit.outcome import Outcome, Plateau


def opening_line(fit: FitState, module: nn.Module, device: torch.device) -> str:
    line = f"Training for {count_of(fit.epochs, 'epoch')} on {device}"
    if fit.dist.size > 1:
        line += f" with {fit.dist.size} processes"
    sizes = [(fit.train_data.rows, "training"), (fit.val_data and fit.val_data.rows, "validation")]
    if counts := [count_of(rows, f"{part} row") for rows, part in sizes if rows]:
        line += f": {', '.join(counts)}"
    if fit.is_resumed:
        line += f". Resuming after {f'batch {fit.batch} of ' if fit.batch else ''}epoch {fit.epoch}"
    elif fit.earlier_epochs:
        line += f". Continuing from {count_of(fit.earlier_epochs, 'earlier epoch')}"
    if fit.frozen_batch_norms:
        line += f". BatchNorm in eval mode stays frozen: {abridged(fit.frozen_batch_norms, 3)}"
    if halves := half_precision_dtypes(module):
        line += f". The weights are {halves[0]}, in which small steps round away: consider module.float()"
    return line + "."


def closing_line(fit: FitState, seconds: float) -> str:
    outcome, history, done = fit.outcome, fit.history, fit.completed_epochs
    under_way = f"in epoch {fit.epoch}" if fit.epoch > done else f"after epoch {done}"
    ending = {
        "completed": f"Completed {count_of(done, 'epoch')}",
        "early_stopping": f"Stopped early after epoch {done}",
        "callback": f"Stopped by a callback after epoch {done}",
        "time_limit": f"Stopped at the time limit in epoch {done}",
        "interrupted": f"Interrupted {under_way}",
        "diverged": f"Diverged {under_way}",
    }.get(fit.stop_reason or "", f"Stopped by an error {under_way}")
    why = f": {_stall(outcome.plateau)}" if outcome.plateau else ""
    line = f"{ending} ({format_duration(seconds)}){why}. Kept {_weights(outcome, history.best_epoch, done)}"
    monitor = outcome.monitor if outcome.monitor and history.has_chosen_best else "val_loss"
    if (best := history.best_epoch) and monitor in history:
        score = f"{monitor} {format_value(history[monitor][best - 1])}"
        if outcome.weights == "last" and best == done == fit.epoch:
            line += f", which were the best ({score})"
        else:
            line += f" ({score})" if outcome.weights == "best" else f"; the best was epoch {best} ({score})"
    unreached = (
        f" The change of {name} to {value:g} at epoch {epoch} was never reached."
        for name, (epoch, value) in outcome.unreached.items()
    )
    read = f" Each pass read {count_of(rows, 'row')}." if (rows := fit.train_data.rows_read) else ""
    return f"{line}.{read}{''.join(unreached)}"


def _stall(plateau: Plateau) -> str:
    margin = f" by {plateau.min_delta:g}" if plateau.min_delta else ""
    in_a_row = " in a row" if plateau.consecutive and plateau.checks > 1 else ""
    return f"{plateau.monitor} did not improve{margin} in {count_of(plateau.checks, 'check')}{in_a_row}"


def _weights(outcome: Outcome, best_epoch: int | None, completed_epochs: int) -> str:
    if outcome.weights == "best" and best_epoch:
        return f"the weights of epoch {best_epoch}, the best"
    if outcome.weights == "best_left":
        return f"the weights of epoch {outcome.kept_epoch}, the best that could still be restored"
    if outcome.weights == "epoch_start":
        return f"the weights from the start of epoch {completed_epochs + 1}"
    return f"the {outcome.weights} weights"
