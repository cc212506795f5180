"""Short runs of each workload and algorithm family give the numbers in pinned_numbers.json.

A change that is meant to alter no result must pass unchanged. To pin a new case, or a result that was wrong, run this
file with TRIGA_PIN=1. The tolerance allows for another CPU's rounding, and TRIGA_PIN=exact allows for none.
"""

import json
import os
from pathlib import Path

import pytest

from common import train, weights

FILE = Path(__file__).with_name("pinned_numbers.json")
CASES = {
    "robot ppo": ["algorithm=ppo", "optim.epochs=2", "optim.minibatch_decisions=16"],
    "robot ppo, cut episodes": ["algorithm=ppo", "rollout.horizon=6", "algorithm.credit=decision"],
    "robot ppo, warmed up": ["algorithm=ppo", "warmup.episodes=4", "algorithm.kl_coef=0.1"],
    "robot grpo": ["algorithm=grpo", "algorithm.entropy_coef=0.01"],
    "robot rloo": ["algorithm=rloo", "optim.epochs=2"],
    "robot reinforce_pp": ["algorithm=reinforce_pp", "algorithm.kl_coef=0.1"],
    "robot sft": ["algorithm=sft"],
    "text grpo": ["algorithm=grpo", "trainer.microbatch_tokens=40"],
    "text grpo, LoRA": ["algorithm=grpo", "policy.lora_rank=2", "algorithm.kl_coef=0.1"],
    "text dr_grpo": ["algorithm=dr_grpo", "algorithm.importance_cap=2"],
    "text dapo": ["algorithm=dapo", "optim.epochs=2"],
    "text gspo": ["algorithm=gspo", "optim.epochs=2"],
    "text ppo": ["algorithm=ppo", "algorithm.credit=token"],
    "text reinforce_pp": ["algorithm=reinforce_pp", "algorithm.kl_coef=0.1"],
    "text sft": ["algorithm=sft"],
    "openvla ppo": ["policy.lora_rank=2"],
    "openvla_oft grpo": ["algorithm=grpo"],
    "openvla_oft sft": ["algorithm=sft", "policy.statistics=unit"],
    "pi0 ppo": ["optim.epochs=2"],
    "pi05 grpo": ["algorithm=grpo", "policy.noise=flow_noise"],
}


def numbers(lines, tensors):
    """Each step's losses and gradient norm, and two checksums of the final weights."""
    found = {
        f"step {line['step']} {name}": value
        for line in lines
        for name, value in line.items()
        if name.startswith(("loss/", "warmup/loss")) or name in ("grad_norm", "reward")
    }
    values = [tensors[name].double().flatten() for name in sorted(tensors)]
    found["sum of weights"] = sum(float(each.sum()) for each in values)
    found["sum of weights' steps"] = sum(float(each.diff().abs().sum()) for each in values)
    return found


@pytest.mark.parametrize("case", CASES)
def test_a_short_run_gives_the_pinned_numbers(case, request, tmp_path):
    workload, mode = case.split()[0], os.environ.get("TRIGA_PIN")
    small = workload in ("robot", "text")
    recipe = request.getfixturevalue(workload) if small else request.getfixturevalue("reference_vla")(workload)
    steps = 3 if small else 2
    lines = train(tmp_path, recipe, *CASES[case], f"run.steps={steps}", "run.eval_every=0", "optim.eps=1e-4")
    found, pinned = numbers(lines, weights(tmp_path, steps)), json.loads(FILE.read_text())
    assert all(line["grad_norm"] > 0 for line in lines if line["step"])
    if mode == "1":
        FILE.write_text(json.dumps(pinned | {case: found}, indent=1) + "\n")
    else:
        assert found == (pinned[case] if mode == "exact" else pytest.approx(pinned[case], rel=1e-3, abs=1e-4))
