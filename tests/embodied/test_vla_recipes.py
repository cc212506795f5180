"""The full-size recipes: planned as they are, and run on real simulators with the tiny checkpoints."""

import json
import re
import subprocess

import numpy as np
import pytest

from common import metrics, same, train, weights
from driving import hosted
from jobs import run
from serving import request, served
from triga import builders, cli
from triga.config import recipes
from triga_envs import End
from vlas import FAMILIES, tiny

FULL_SIZE = {name: family for name in recipes.shipped() for family in FAMILIES if name.endswith(f"_{family}")}
NO_DOWNLOAD = ["env.id=PickCube-v1", "env.kwargs.control_mode=pd_ee_delta_pose", "policy.instruction=lift the cube"]
VARIED = {
    "libero": ["env.reach_reward=1", "env.id=spatial/0"],
    "maniskill": NO_DOWNLOAD,
    "metaworld": ["env.id=reach-v3", "env.image_size=64", "env.effects=false", "env.sparse=false"],
}
RUNNABLE = [name for name in FULL_SIZE if name.partition("_")[0] in VARIED and "_sft_" not in name]
IN_CI = ("libero_ppo_pi0", "libero_ppo_groot")
WITH_RATIOS = [name for name in RUNNABLE if "_dsrl_" not in name]


@pytest.mark.parametrize("name", FULL_SIZE)
def test_each_is_planned_within_its_cards_with_no_download(name, capsys):
    path = ["policy.path=owner/model"] * ("Set policy.path" in recipes.shipped()[name].summary)
    gpus, card = re.match(r"(\d+) x (\d+) GB", recipes.shipped()[name].needs).groups()
    assert (
        cli.main(["plan", name, f"cluster.gpus_per_node={gpus}", "cluster.nodes=1", f"cluster.gpu_gb={card}", *path])
        == 0
    )
    printed = capsys.readouterr().out
    counts = re.search(r"about (\S+) M trainable and (\S+) M frozen", printed).groups()
    published = {"pi0": 3_240, "pi05": 3_240, "smolvla": 403, "groot": 2_828}.get(FULL_SIZE[name], 7_540)
    assert sum(float(count.replace(",", "")) for count in counts) == pytest.approx(published, rel=0.05)
    small = recipes.load(name, [*path, "smoke=true"])
    assert "_sft_" in name or builders.env(small).rules().limit(None, evaluation=False) <= 8 * small.env.chunk
    assert float(re.search(r"A GPU needs about (\S+)", printed)[1]) > 3 and "It fits" in printed.splitlines()[-1]


def test_each_family_has_a_recipe_for_one_card_of_24_gb():
    assert {family for name, family in FULL_SIZE.items() if recipes.shipped()[name].needs == "1 x 24 GB"} == {*FAMILIES}


@pytest.mark.long
@pytest.mark.parametrize("name", RUNNABLE)
def test_each_takes_steps_in_its_simulator(name, random_vlas, tmp_path):
    settings = [*tiny(random_vlas, FULL_SIZE[name]), "smoke=true", *VARIED[name.partition("_")[0]], "rollout.groups=1"]
    settings += ["env.num_envs=1", "eval.episodes=1", "run.save_every=1"]
    lines = train(tmp_path / "learning", name, *settings)
    assert [line["step"] for line in lines] == [0, 1, 2] and all(line["grad_norm"] > 0 for line in lines[1:])
    assert not same(weights(tmp_path / "learning", 1), weights(tmp_path / "learning", 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name not in IN_CI)) for name in WITH_RATIOS]
)
def test_at_learning_rate_0_nothing_is_clipped(name, random_vlas, tmp_path):
    settings = [*tiny(random_vlas, FULL_SIZE[name]), "smoke=true", *VARIED[name.partition("_")[0]], "optim.lr=0"]
    settings += ["optim.value_lr=0"] * ("_ppo_" in name)
    lines = train(tmp_path / "still", name, *settings, "run.eval_every=0")
    print(name, "logprob_gap", [line["logprob_gap"] for line in lines])
    limit = 1e-5 if FULL_SIZE[name] == "groot" else 1e-3
    assert all(line["logprob_gap"] < limit and line["clip_fraction"] == 0 < line["grad_norm"] for line in lines)


@pytest.mark.long
def test_a_smolvla_on_the_real_smolvlm2_is_fine_tuned_and_then_takes_ppo_steps_on_libero(tmp_path):
    """The demonstrations are a tiny random policy's episodes in LIBERO, since it has no scripted expert."""
    short = [*VARIED["libero"], "smoke=true", "env.num_envs=1", "rollout.groups=1", "run.eval_every=0"]
    train(tmp_path / "tiny", "libero_ppo_smolvla", *tiny(None, "smolvla"), *short, "run.steps=1")
    assert cli.main(["record", str(tmp_path / "tiny"), "--to", str(tmp_path / "data"), "--episodes", "1"]) == 0

    imitating = ["policy.path=HuggingFaceTB/SmolVLM2-256M-Video-Instruct", f"env.id={tmp_path / 'data'}"]
    imitating += ["env.num_envs=1", "rollout.groups=1", "run.steps=2", "run.save_every=1", "run.eval_every=0"]
    lines = train(tmp_path / "sft", "libero_sft_smolvla", *imitating, "optim.warmup_steps=0")
    assert all(line["grad_norm"] > 0 for line in lines)
    assert not same(weights(tmp_path / "sft", 1), weights(tmp_path / "sft", 2))

    from_sft = [f"run.init_from={tmp_path / 'sft'}", *short, "run.save_every=1"]
    still = train(tmp_path / "still", "libero_ppo_smolvla", *from_sft, "optim.lr=0", "optim.value_lr=0", "run.steps=1")
    print("at learning rate 0:", {key: still[0][key] for key in ("logprob_gap", "approx_kl", "clip_fraction")})
    assert still[0]["logprob_gap"] < 1e-3 and still[0]["clip_fraction"] == 0 < still[0]["grad_norm"]
    train(tmp_path / "ppo", "libero_ppo_smolvla", *from_sft, "run.steps=1")
    assert not same(weights(tmp_path / "still", 1), weights(tmp_path / "ppo", 1))


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_on_two_ranks_under_ray_and_exports(family, vla, tmp_path):
    settings = [vla(family), "run.steps=2", "optim.epochs=2", "optim.eps=1e-4", "optim.lr=1e-4"]
    alone = train(tmp_path / "alone", *settings)
    run(tmp_path / "ray", *settings, "placement.trainer=cpu:2")
    assert (tmp_path / "ray/checkpoints/step_2/policy.2-of-2.safetensors").exists()
    for expected, line in zip(alone, metrics(tmp_path / "ray"), strict=True):
        assert line["logprob_gap"] < 1e-3 and line["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.01)
    assert cli.main(["export", str(tmp_path / "ray"), "--to", str(tmp_path / "export")]) == 0


CLIENT = """
import json, sys
import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy

policy = WebsocketClientPolicy("127.0.0.1", int(sys.argv[1]), api_key="secret")
for line in sys.stdin:
    request = dict(np.load(line.strip()))
    print(json.dumps(policy.infer({**request, "prompt": str(request["prompt"])})["actions"].tolist()), flush=True)
"""


@pytest.mark.long
def test_openpis_client_drives_a_libero_episode_as_the_evaluation_does(random_vlas, openpi_python, tmp_path):
    settings = [*tiny(random_vlas, "openvla_oft"), "smoke=true", *VARIED["libero"], "eval.protocol=openpi"]
    settings += ["eval.episodes=1", "eval.record=0", "env.max_steps=220", "env.train_max_steps=8", "run.steps=1"]
    train(tmp_path / "run", "libero_ppo_openvla_oft", *settings, "env.wrist_camera=true", "policy.cameras=2")
    (expected,) = json.loads((tmp_path / "run/eval/step_1.json").read_text())["episodes"]
    assert cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "export")]) == 0

    config, pipes = (
        recipes.load(str(tmp_path / "run/config.yaml")),
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    with (
        served(tmp_path / "export", "--api-key", "secret") as port,
        subprocess.Popen([openpi_python, "-c", CLIENT, str(port)], text=True, env={"no_proxy": "*"}, **pipes) as client,
        hosted(builders.env(config).factory(), builders.env(config).rules()) as libero,
    ):
        (obs,), end, rewards = libero.reset({0: (0, 0)}, evaluation=True).values(), End.OPEN, []
        while end == End.OPEN:
            np.savez(tmp_path / "request.npz", **request(obs))
            print(tmp_path / "request.npz", file=client.stdin, flush=True)
            (step,) = libero.step({0: np.array(json.loads(client.stdout.readline()), np.float32)}).values()
            obs, end, rewards = step["obs"], step["end"], [*rewards, *step["rewards"]]
    print(f"served: {len(rewards)} steps, return {sum(rewards)}; evaluated: {expected}")
    assert len(rewards) == expected["length"] and abs(expected["return"]) > 0.01
    assert sum(rewards) == pytest.approx(expected["return"], abs=1e-4)
