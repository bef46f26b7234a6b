"""What the built-in callbacks of one fit tell each other, and the closing line."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Notes:
    steered: dict[str, str] = field(default_factory=dict)  # who changes each setting
    announced: set[str] = field(default_factory=set)  # names that will be logged, though not in every epoch
    monitor: str | None = None  # the name by which a stopper chooses the best epoch
    why_stopped: str | None = None
    weights_kept: str | None = None
    remarks: list[str] = field(default_factory=list)


@dataclass
class Storage:
    paths: set[Path] = field(default_factory=set)  # the files that this fit writes
    checkpoint_folder: Path | None = None
    identity: dict[str, Any] = field(default_factory=dict)  # what a checkpoint must share with this run
    saved_callbacks: dict[str, Any] = field(default_factory=dict)
    resume: Callable[[Any], None] | None = None  # loads the checkpoint into the run
