"""The settings of a distillation experiment, and its presets."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from ._networks import ARCHITECTURES

CHOICES = {"teacher": ARCHITECTURES, "student": ARCHITECTURES, "schedule": ("steps", "cosine")}
LEAST = {"shift": 0, "batch": 2, "bank": 2}
DROPS = 150 / 240, 180 / 240, 210 / 240
STUDENT = "student", "epochs", "learning_rate"
SHARED = "schedule", "batch", "weight_decay", "shift"  # by the teacher and the students
# The paper's Table 7: TCR's β for each crop grid, at each of these numbers of concepts.
PAPER_CONCEPTS = 2, 5, 10, 20
PAPER_BETAS = {
    1: (30.0, 20.0, 10.0, 1.0),
    2: (5.0, 2.0, 0.2, 0.9),
    3: (6.0, 1.3, 1.0, 0.8),
    4: (0.9, 1.0, 2.0, 2.0),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The defaults are the paper's. docs/transfer.md explains each field."""

    teacher: str = "resnet32x4"
    teacher_epochs: int = 240
    teacher_learning_rate: float = 0.05
    student: str = "resnet8x4"
    epochs: int = 240
    learning_rate: float = 0.05
    schedule: str = "steps"
    batch: int = 64
    weight_decay: float = 5e-4
    shift: int = 4
    concepts: tuple[int, ...] = (20, 10)
    grid: int = 3
    crop_images: int = 50_000
    bank: int = 2048
    adjusted: bool = False
    fitnet_beta: tuple[float, ...] = (100.0,)
    spkd_beta: tuple[float, ...] = (3000.0,)
    topkd_beta: tuple[float, ...] = (4.0,)
    tcr_beta: tuple[float, ...] = ()  # none means the paper's
    rips_passes: int = 16
    rips_clouds: int = 200_000
    rips_epochs: int = 1000
    checkpoint_seconds: float = 60.0

    def betas(self, method: str, concepts: int | None = None) -> tuple[float, ...]:
        if concepts is not None and not self.tcr_beta:
            # Off the paper's table, its nearest entry stands in.
            nearest = min(PAPER_CONCEPTS, key=lambda count: abs(math.log(count / concepts)))
            return (PAPER_BETAS[min(self.grid, max(PAPER_BETAS))][PAPER_CONCEPTS.index(nearest)],)
        return getattr(self, f"{method}_beta", (0.0,))

    def rate_at(self, epoch: int, part: float) -> float:
        """The students' learning rate, `part` of the way through an epoch."""
        if self.schedule == "cosine":
            return self.learning_rate * ((1 + math.cos(math.pi * (epoch + part) / self.epochs)) / 2)
        return self.learning_rate * 0.1 ** sum(epoch / self.epochs >= drop for drop in DROPS)

    def picked(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


PRESETS = {
    "small": Settings(
        teacher="small-teacher",
        teacher_epochs=30,
        teacher_learning_rate=0.1,
        student="small-student",
        epochs=16,
        learning_rate=0.1,
        schedule="cosine",
        shift=2,
        concepts=(20,),
        crop_images=2000,
        fitnet_beta=(10.0,),
        spkd_beta=(300.0,),
        tcr_beta=(1.0,),
        rips_passes=1,
        rips_clouds=1024,
        rips_epochs=25,
    ),
    "paper": Settings(),
    "paper-shufflenet": Settings(student="shufflenetv2", learning_rate=0.01),
}


def settings_of(preset: str, changes: Mapping[str, Any]) -> Settings:
    if preset not in PRESETS:
        raise ValueError(f"There is no preset {preset!r}. Use one of: {', '.join(PRESETS)}.")
    defaults = dataclasses.asdict(PRESETS[preset])
    if unknown := changes.keys() - defaults.keys():
        raise ValueError(f"--set {min(unknown)}: no such setting. Use: {', '.join(defaults)}.")
    checked = {name: _checked(name, value, defaults[name]) for name, value in changes.items()}
    return Settings(**defaults | checked)


def _checked(name: str, value: Any, default: Any) -> Any:
    if name == "tcr_beta" and isinstance(default, tuple):
        if value in ("paper", (), []):
            return ()
        default = (0.0,)
    if isinstance(default, tuple):
        values = value if value and isinstance(value, tuple | list) else [value]
        return tuple(dict.fromkeys(_checked(name, one, default[0]) for one in values))
    if isinstance(default, str):
        fits, wanted = str(value) in CHOICES[name], f"one of {', '.join(CHOICES[name])}"
    elif isinstance(default, bool):
        fits, wanted = isinstance(value, bool), "true or false"
    elif isinstance(default, int):
        least = LEAST.get(name, 1)
        fits, wanted = type(value) is int and value >= least, f"a whole number from {least}"
    else:
        fits, wanted = type(value) in (int, float) and 0 <= value < math.inf, "a number from 0"
    if not fits:
        raise ValueError(f"--set {name}={value}: it must be {wanted}.")
    return type(default)(value)
