"""The quality that 4.5 bits are meant to reach, on data that the calibration did not see."""

from collections.abc import Iterator
from dataclasses import dataclass

from quality_model import INT8, RUNGS, ModelUnderTest

_DDPM_W4A8, _BELOW_INT8 = 45.4, 3.0
T5_W4A8, SMOLLM_W4A8 = (21.4, 19.1), (18.1, 16.3)
"""In dB, on prompts and on prose."""


@dataclass(frozen=True)
class Target:
    label: str
    measured: float
    wanted: float

    def __str__(self) -> str:
        verdict = "met" if round(self.measured, 1) >= round(self.wanted, 1) else "missed"
        return f"| {self.label} | {self.measured:.1f} | {self.wanted:.1f} | {verdict} |"


def of_pictures(subject: ModelUnderTest) -> Iterator[Target]:
    uniform = subject.method("W4A8, calibrated", RUNGS[4], subject.calibration)
    yield Target("DDPM, calibrated W4A8", uniform.scores[0], _DDPM_W4A8)
    plan, int8 = subject.fitted("Plan for 4.5 bits", 4.5), subject.method("int8", INT8)
    yield Target("DDPM, plan of 4.5 bits", plan.scores[0], int8.scores[0] - _BELOW_INT8)


def of_text(name: str, subject: ModelUnderTest, wanted: tuple[float, float], **options: bool) -> Iterator[Target]:
    uniform = subject.method("W4A8, calibrated", RUNGS[4], subject.calibration, **options)
    for column, measured, least in zip(subject.columns, uniform.scores, wanted, strict=True):
        yield Target(f"{name}, calibrated W4A8, {column.lower()}", measured, least)
