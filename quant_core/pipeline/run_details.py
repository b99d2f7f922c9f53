"""The parts of a report that say how a result came about: where it is stored, and what Auto Quantize did."""

from dataclasses import dataclass, field

from ..errors import Wording
from ..planning.automatic import DefaultSize

CLEARLY_MORE = 1.5
"""A reduced calibration is redone only with this many times the RAM or the runs that it had."""


class StorageLocation(Wording):
    CACHE = "the cache"
    TEMP = "ComfyUI's temp folder"
    RAM = "RAM"


@dataclass
class Storage:
    """What one run of a node did in the store."""

    place: StorageLocation = StorageLocation.RAM
    name: str = ""
    """The name of the result's entry."""
    found: bool = False
    """Whether the result was there already."""
    evicted: list[tuple[str, int]] = field(default_factory=list)
    """The name and the size of each entry that was deleted."""
    refusals: list[tuple[str, StorageLocation, str]] = field(default_factory=list)
    """For each thing that could not be stored: what it is, the place that refused it, and why."""


class RecalibrationReason(Wording):
    """Why a stored calibration of the same weights was not used."""

    ASKED = "recalibrate is on"
    EFFORT = "the effort is higher"
    RAM = "there is more free RAM"
    TIME = "there is time for more runs"
    ENCODER = "the text encoder, or the prompt in positive, gives a very different output"
    SIGMAS = "the sigmas cover another range of noise levels"
    LATENT = "these sigmas start from a partly denoised latent, which only one of the two runs had"
    LORAS = "the LoRAs are much stronger or much weaker than before"
    PATCHES = "a patch changes the model's output a lot"


@dataclass(frozen=True)
class CalibrationScope:
    """How much of a full calibration the machine has memory and time for."""

    effort: int
    """The most runs that the chosen effort allows."""
    runs: int
    wanted_runs: int
    memory: int
    """The bytes allowed for the statistics."""
    wanted_memory: int
    wanted_ram: int
    """The free RAM that the full statistics would need."""
    small_latent: bool = False
    copy_bits: float = 0.0
    """If the model is too large to run, the bits per weight of the temporary copy that runs in its place."""

    @property
    def is_narrowed(self) -> bool:
        return 1.25 * self.memory < self.wanted_memory

    def falls_short_of(self, now: "CalibrationScope") -> RecalibrationReason | None:
        """Why a calibration with this scope should be redone with the scope `now`. None if it should not."""
        if now.effort > self.effort:
            return RecalibrationReason.EFFORT
        if now.memory < self.memory / CLEARLY_MORE or now.runs / now.wanted_runs < self.runs / self.wanted_runs:
            return None  # The new calibration would have less RAM or fewer of its runs, so it may be no better.
        is_wider = self.is_narrowed and now.memory >= min(CLEARLY_MORE * self.memory, now.wanted_memory)
        if is_wider or (self.small_latent and not now.small_latent) or (0 < self.copy_bits < 7 and not now.copy_bits):
            return RecalibrationReason.RAM
        # The number of wanted runs depends on the steps, so both the runs and their share of that number must rise.
        gain = min(now.runs / self.runs, (now.runs / now.wanted_runs) / (self.runs / self.wanted_runs))
        return RecalibrationReason.TIME if gain >= CLEARLY_MORE else None


@dataclass(frozen=True)
class Estimate:
    """What the work will take, in bytes and seconds."""

    ram: int
    card: int
    disk: int
    seconds: float


@dataclass(frozen=True)
class NodeRun:
    """What this run of the node did. A run that found its result in the store has no estimate."""

    calibrated: bool = False
    redone: RecalibrationReason | None = None
    estimate: Estimate | None = None


@dataclass(frozen=True)
class OutputError:
    value: float
    """The norm of the output's error, relative to the output's norm."""
    data: str
    """What it was measured on."""
    against_copy: bool = False
    """Whether the reference was a temporary quantized copy, because the original was too large to run."""


@dataclass(frozen=True)
class MeasuredModel:
    """A model's output error, bytes and speed on the held-out prompts."""

    error: float
    size: int
    seconds_a_step: float = 0.0


@dataclass(frozen=True)
class ReferenceErrors:
    """Output errors that give the result's error a scale. They are measured once, with the first run's patches."""

    own: float
    stock: float
    """The error of ComfyUI's own rounding at about the same size."""
    stock_format: str
    another_seed: float | None


@dataclass
class AutoDetails:
    """What Auto Quantize adds to a report."""

    on_card: bool
    spare: int
    """The bytes of VRAM, or of RAM without a GPU, that the model leaves free. Negative if it does not fit."""
    default: DefaultSize | None
    """How the size was chosen, unless the user gave it."""
    stayed_fp8: bool = False
    """Whether there are fp8 layers that int8 would make neither smaller nor faster."""
    coarse: tuple[str, ...] = ()
    """The layers that came with fewer than 8 bits."""
    adapters: int = 0
    """The number of layers with a LoRA that was not merged into the weight."""
    calibrated_on: str = ""
    """The calibration's data, in words. Empty without a calibration."""
    swept: int = 0
    """The number of quantized modulation layers whose statistics come from a sweep of all timesteps."""
    scope: CalibrationScope | None = None
    """None unless Auto Quantize made the calibration."""
    run: NodeRun = field(default_factory=NodeRun)
    error: OutputError | None = None
    scale: ReferenceErrors | None = None
    comparison: tuple[MeasuredModel, MeasuredModel] | None = None
    """The result, and the model in `compare_with`."""
    error_failure: str = ""
    """Why the output's error could not be measured, if that was tried."""
