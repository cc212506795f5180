"""The rows of the benchmark, their targets on an H100 or H200, and how a row is printed."""

from dataclasses import dataclass, field
from typing import NamedTuple

HEADER = "| Work | Ours | Stock | Ratio | Target | Verdict |\n|---|---|---|---|---|---|"
TIMES = "\N{MULTIPLICATION SIGN}"
UNITS_PER_SECOND = {"s": 1, "ms": 1000}


class Failure(NamedTuple):
    """A process that gave no result."""

    reason: str
    output: str


@dataclass(frozen=True)
class Row:
    work: str
    model: str
    """The function in `checkpoints` that writes the model."""
    unit: str
    """`s` and `ms` are the time of a call, and any other unit is a rate."""
    target: float
    """With a stock side, this is the least speed-up over it. Without one, it is a figure in `unit`."""
    ours: str
    """Triga's side, as MODULE:FUNCTION."""
    stock: str | None = None
    arguments: dict[str, int] = field(default_factory=dict)
    """The keyword arguments that both sides get."""

    @property
    def is_duration(self) -> bool:
        return self.unit in UNITS_PER_SECOND

    def figure(self, seconds: list[float], amounts: list[int]) -> float:
        """Return the mean over the timed calls. A median would hide a call that compiles again."""
        if self.is_duration:
            return UNITS_PER_SECOND[self.unit] * sum(seconds) / len(seconds)
        return sum(amounts) / sum(seconds)

    def speedup(self, ours: float, other: float) -> float:
        return other / ours if self.is_duration else ours / other


ROWS = {
    "oft_act": Row(
        work="OFT with LoRA, acting on 64",
        model="openvla",
        unit="ms",
        target=1.3,
        ours="ours_vla:oft_act",
        stock="stock_vla:oft_act",
        arguments={"rows": 64},
    ),
    "oft_update": Row(
        work="OFT with LoRA, updating",
        model="openvla",
        unit="decisions/s",
        target=2,
        ours="ours_vla:oft_update",
        stock="stock_vla:oft_update",
        arguments={"rows": 96},
    ),
    "openvla_act": Row(
        work="OpenVLA with LoRA, acting on 8",
        model="openvla",
        unit="ms",
        target=4,
        ours="ours_vla:openvla_act",
        stock="stock_vla:openvla_act",
        arguments={"rows": 8},
    ),
    "pi0_act_1": Row(
        work="π0, acting on 1",
        model="pi0",
        unit="ms",
        target=20,
        ours="ours_vla:pi0_act",
        arguments={"rows": 1},
    ),
    "pi0_act_64": Row(
        work="π0, acting on 64",
        model="pi0",
        unit="ms",
        target=330,
        ours="ours_vla:pi0_act",
        arguments={"rows": 64},
    ),
    "pi0_update": Row(
        work="π0's expert, updating over 4 epochs",
        model="pi0",
        unit="decisions/s",
        target=450,
        ours="ours_vla:pi0_update",
        arguments={"rows": 256, "epochs": 4},
    ),
    "decode": Row(
        work="Decoding 128 rows, 1.5B",
        model="qwen",
        unit="tokens/s",
        target=10,
        ours="ours_text:decode",
        stock="stock_text:decode",
    ),
    "train_256": Row(
        work=f"Training on 8 {TIMES} (128 + 256) tokens, 1.5B",
        model="qwen",
        unit="completion tokens/s",
        target=5,
        ours="ours_text:train",
        stock="stock_text:train",
        arguments={"completion_tokens": 256},
    ),
    "train_2048": Row(
        work=f"Training on 8 {TIMES} (128 + 2,048) tokens, 1.5B",
        model="qwen",
        unit="completion tokens/s",
        target=1.6,
        ours="ours_text:train",
        stock="stock_text:train",
        arguments={"completion_tokens": 2048},
    ),
    "grpo_step": Row(
        work=f"A whole GRPO step against TRL, 1.5B, 16 {TIMES} 8 {TIMES} 256",
        model="qwen",
        unit="s",
        target=5,
        ours="ours_text:grpo_step",
        stock="stock_text:grpo_step",
    ),
    "oft_sleep": Row(
        work="Sleeping and waking OFT",
        model="openvla",
        unit="s",
        target=1,
        ours="ours_vla:oft_sleep",
        arguments={"rows": 64},
    ),
}


def format_row(row: Row, ours: float | Failure, stock: float | Failure | None, *, tiny: bool) -> str:
    """Return a line of Markdown. The ratio is how many times faster Triga is, in any unit."""
    ratio = ""
    is_met = None
    if isinstance(ours, float) and isinstance(stock, float):
        speedup = row.speedup(ours, stock)
        ratio = f"{speedup:.2f} {TIMES}"
        is_met = speedup >= row.target
    elif isinstance(ours, float) and row.stock is None:
        is_met = row.speedup(ours, row.target) >= 1

    verdict = ""
    if is_met is not None and not tiny:
        verdict = "met" if is_met else "missed"
    target = f"{row.target:g} {TIMES if row.stock else row.unit}"
    cells = [row.work, _format_side(ours, row.unit), _format_side(stock, row.unit), ratio, target, verdict]
    return f"| {' | '.join(cells)} |"


def _format_side(figure: float | Failure | None, unit: str) -> str:
    if figure is None:
        return ""
    if isinstance(figure, Failure):
        return f"failed: {figure.reason}"
    return f"{figure:,.0f} {unit}" if figure >= 100 else f"{figure:.3g} {unit}"
