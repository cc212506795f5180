"""The CUDA branches, unchanged, on cards that are not there: bash tests/run.sh simulated_gpu"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.simulated_gpu

ON_EVERY_CARD = ("qwen2", "moonlight", "pi0")
"""Their kernels are those that depend on the card: FlexAttention's, the experts', and a VLA's attention and norms."""
ON_ONE_CARD = ("openvla", "oft", "smolvla", "pi05", "groot")
MODELS = {"H100": (*ON_ONE_CARD, *ON_EVERY_CARD), "A100": ON_EVERY_CARD, "L40S": ON_EVERY_CARD}
REPLAYED = ("replayed decisions", "replayed log-probs", "replayed gradient")


def simulate(*arguments):
    script = Path(__file__).with_name("simulate.py")
    ended = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-6000:]
    return dict(map(json.loads, ended.stdout.splitlines()))


@pytest.mark.parametrize(("card", "model"), [(card, model) for card, models in MODELS.items() for model in models])
def test_a_full_size_model_acts_and_trains_by_replays_with_kernels_that_fit_the_card(card, model):
    rows = simulate(card, "count", model)
    assert rows.pop("cubins") > 20
    assert rows
    for title, counts in rows.items():
        if "acting" in title:
            assert counts["launches"] < 100 < 1000 < counts["kernels"], title
        elif "decoding" in title:
            assert counts["launches"] < counts["kernels"] / 4, title
        elif model == "moonlight":  # It has only two layers, and before Hopper its experts cannot be captured.
            assert (counts["launches"] < counts["kernels"]) == (card == "H100"), title
        else:
            assert counts["launches"] < counts["kernels"] / 4, title


@pytest.mark.parametrize(("model", "precision", "limit"), [("qwen2", "float16", 2e-2), ("deepseek", "float32", 1e-4)])
def test_the_generated_kernels_give_the_plain_paths_numbers(model, precision, limit):
    gaps = simulate("H100", "numbers", model, precision)
    assert gaps.keys() == {"compiled decisions", "log-probs", "gradient", *REPLAYED}
    assert 0 < max(gaps.values()) < limit


def test_each_planted_fault_is_noticed():
    errors = {fault: outcome.partition(":")[0] for fault, outcome in simulate("A100", "planted").items()}
    assert errors == {
        "nothing": "passed",
        "a read in a capture": "CaptureError",
        "an upload in a capture": "CaptureError",
        "a mask in a capture": "CaptureError",
        "experts' offsets in a capture": "CaptureError",
        "a mix of devices": "FakeTensorDeviceMismatchError",
        "a graph break": "Unsupported",
        "too much shared memory": "DoesNotFit",
    }


def test_each_planted_fault_in_a_kernel_is_noticed():
    outcomes = simulate("H100", "planted", "numbers")
    assert "OutOfBounds" in outcomes["out of bounds"]
    assert outcomes["a wrong table"]["log-probs"] < 1e-4
    assert outcomes["a wrong table"]["gradient"] > 0.01
