"""The parts of a report that say how a result came about: where it is kept, and what Auto Quantize did for it."""

from dataclasses import dataclass, field

from ..errors import Wording
from ..planning.automatic import DefaultSize

CLEARLY_MORE = 1.5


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
    """What could not be kept, where, and why."""


class RecalibrationReason(Wording):
    """Why a stored calibration of the same weights was not used."""

    ASKED = "recalibrate is on"
    EFFORT = "the effort is higher"
    RAM = "there is more free RAM"
    TIME = "there is time for more runs"
    ENCODER = "the text encoder, or the prompt in positive, gives a very different output"
    SIGMAS = "the sigmas cover another range"
    LATENT = "these sigmas need a finished latent, and only one of the two runs had one"
    LORAS = "the LoRAs change the weights much more or much less"
    PATCHES = "a patch changes the model's output a lot"


@dataclass(frozen=True)
class CalibrationScope:
    """How much of a full calibration the machine has room and time for."""

    effort: int
    """The most runs that the chosen effort allows."""
    runs: int
    wanted_runs: int
    memory: int
    """The bytes allowed for the statistics."""
    wanted_memory: int
    wanted_ram: int
    """The free RAM with which the statistics would have their full width."""
    small_latent: bool = False
    copy_bits: float = 0.0
    """If the model is too large to run, the bits per weight of the temporary copy that runs in its place."""

    @property
    def is_narrowed(self) -> bool:
        return 1.25 * self.memory < self.wanted_memory

    def falls_short_of(self, now: "CalibrationScope") -> RecalibrationReason | None:
        """Why a calibration of this scope is worth making again, if it is."""
        if now.effort > self.effort:
            return RecalibrationReason.EFFORT
        if now.memory < self.memory / CLEARLY_MORE or now.runs / now.wanted_runs < self.runs / self.wanted_runs:
            return None  # It would gain in one way and lose in the other.
        is_wider = self.is_narrowed and now.memory >= min(CLEARLY_MORE * self.memory, now.wanted_memory)
        if is_wider or (self.small_latent and not now.small_latent) or (0 < self.copy_bits < 7 and not now.copy_bits):
            return RecalibrationReason.RAM
        # Another number of steps changes how many runs are wanted, so both the count and the share have to rise.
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
    """What this run of the node did. One that found its result in the store has no estimate."""

    calibrated: bool = False
    redone: RecalibrationReason | None = None
    estimate: Estimate | None = None


@dataclass(frozen=True)
class OutputError:
    value: float
    """The norm of the output's error, as a share of the output's."""
    data: str
    """What it was measured on."""
    against_copy: bool = False


@dataclass(frozen=True)
class MeasuredModel:
    """One model on the held-out prompts."""

    error: float
    size: int
    seconds_a_step: float = 0.0


@dataclass(frozen=True)
class ReferenceErrors:
    """Errors to hold the result's against. They are measured once, with the patches that the result was made with."""

    own: float
    stock: float
    """Of ComfyUI's own rounding at about the same size."""
    stock_format: str
    another_seed: float | None


@dataclass
class AutoDetails:
    """What Auto Quantize adds to a report."""

    on_card: bool
    spare: int
    """The bytes that are left beside the model. Below 0, that many do not fit."""
    default: DefaultSize | None
    """How the size was chosen, unless the user gave it."""
    stayed_fp8: bool = False
    """Whether there are fp8 layers that int8 would make neither smaller nor faster."""
    fast_share: float = 0.0
    """The share of the quantized weights that run on a fast kernel."""
    coarse: tuple[str, ...] = ()
    """The layers that came with fewer than 8 bits."""
    adapters: int = 0
    """The number of layers with a LoRA that was not rounded in."""
    calibrated_on: str = ""
    """Empty without a calibration."""
    swept: int = 0
    """The number of quantized modulation layers whose statistics come from a sweep."""
    scope: CalibrationScope | None = None
    """None unless Auto Quantize made the calibration."""
    run: NodeRun = field(default_factory=NodeRun)
    error: OutputError | None = None
    scale: ReferenceErrors | None = None
    comparison: tuple[MeasuredModel, MeasuredModel] | None = None
    """The result, and the model in `compare_with`."""
    error_failure: str = ""
    """Why the output's error could not be measured, if that was tried."""
