"""Sorting the fits of an experiment into stacks, and running each stack for as long as it pays."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager

import torch

from fitkit.accel.accelerator import OpenFit
from fitkit.accel.reasons import Refusal
from fitkit.accel.stacking.admission import TOO_FEW, held_bytes
from fitkit.accel.stacking.member import Member
from fitkit.accel.stacking.stack import Stack
from fitkit.accel.stacking.step import Templates
from fitkit.accel.stacking.view import TRAINING
from fitkit.accel.stacking.weights import layout_of

MOST_MEMBERS = 128
MOST_BYTES = 256 << 20  # held by all the fits that are under way at once
FEWEST_MEMBERS = 4
FEWEST_STEPS = 1500  # summed over all members; fewer would not repay the time spent on recording
# A new stack takes as long as this many plain steps of each member. With shorter epochs, only a few stacks are made.
STEPS_PER_STACK, FREE_STACKS, EPOCHS_PER_STACK = 16, 6, 8
FEWEST_LIVE, SPARE_ROWS = 0.6, 8  # rebuilding a stack costs more than computing a few unused rows


def fit_together(
    openings: Iterator[AbstractContextManager[OpenFit | None]], refusal: str | None, show: Callable[[float], object]
) -> None:
    """Run as many fits as may be in memory at once. The others are left in `openings`.

    With a `refusal`, they run one by one. After each stacked epoch, `show` gets the summed progress of the
    unfinished fits, where a whole fit counts as 1.
    """
    members: list[Member] = []
    templates, room = Templates(), MOST_BYTES
    with torch.enable_grad():
        try:
            for opening in openings:
                members.append(member := Member(opening, refusal))
                member.resume(None)  # only now, so that an interrupt finds it in the list and ends it
                _signature(member, templates)  # a fit that is refused runs to its end here, which frees its memory
                room -= member.bytes or MOST_BYTES
                members = [each for each in members if not each.is_done]
                if len(members) == MOST_MEMBERS or room <= 0:
                    break
            while waiting := [member for member in members if not member.is_done]:
                for alike in _sorted(waiting, templates):
                    _run(alike, templates, lambda: show(sum(member.share_done for member in members)))
                templates = Templates()  # a schedule could otherwise add some in every epoch
        except BaseException as error:
            for member in members:
                member.abort(error)
            raise


def _signature(member: Member, templates: Templates) -> Hashable:
    """A key that is equal for members that can share a stack. It is cached until the member trains again."""
    if not member.is_done and member.signature is None:
        try:
            view = member.new_view()
            size, rows = view.sizes()[TRAINING][0], sum(map(sum, view.sizes()))
            template = templates.of(view, TRAINING, view.data(TRAINING, size))
            member.signature = template.signature, layout_of(view), view.form_of(TRAINING), view.loop.position.batch
            member.bytes = held_bytes(view.loop, view.tensors) + template.bytes + template.kept_bytes * rows // size
        except Refusal as refusal:
            member.finish_alone(str(refusal))
    return member.signature


def _sorted(members: list[Member], templates: Templates) -> list[list[Member]]:
    """Group the members by signature, and order each group so that equal batch sizes are adjacent."""
    alike: dict[Hashable, list[Member]] = defaultdict(list)
    taken: set[torch.Tensor] = set()
    for member in members:
        if (signature := _signature(member, templates)) is None:
            continue
        if taken.isdisjoint(own := {*member.view.tensors} - {*member.view.constants}):
            alike[signature].append(member)
        else:
            member.finish_alone("it shares a trained parameter or a buffer with another fit")
        taken |= own
    return [sorted(each, key=lambda member: member.view.sizes()) for each in alike.values()]


def _run(members: list[Member], templates: Templates, after_epoch: Callable[[], object]) -> None:
    """Train one group as a stack, until each member has finished or has left to wait for another stack."""
    epochs = sum(each.loop.config.epochs - each.loop.position.completed_epochs for each in members)
    steps = len(members[0].view.sizes()[TRAINING])
    refusal = TOO_FEW if len(members) < FEWEST_MEMBERS or epochs * steps < FEWEST_STEPS else None
    keeps_changing = any(each.stacks >= FREE_STACKS + each.loop.position.epoch // EPOCHS_PER_STACK for each in members)
    if keeps_changing and steps < STEPS_PER_STACK:
        refusal = "something that it reads keeps changing, and its epochs are too short to repay a new stack each time"
    stack = None if refusal else Stack(members, templates)
    fewest_live = max(2, min(FEWEST_LIVE * len(members), len(members) - SPARE_ROWS))
    while stack and len(stack.live) >= fewest_live:
        try:
            diverged = stack.train_epoch()
        except Refusal as error:
            refusal = str(error)
            break
        except (RuntimeError, IndexError):  # as from a user's loss on NaN; training alone shows which fit is at fault
            for member in list(stack.live.values()):
                member.resume(False)
            break
        for row, member in list(stack.live.items()):
            member.resume(row not in diverged)
        after_epoch()
    for member in list(stack.live.values()) if stack else members:
        if refusal:
            member.finish_alone(refusal)
        else:
            member.leave_stack()
