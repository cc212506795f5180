"""The published VLAs in the trainer: sampler and trainer agree, frozen layers run once, and ranks change nothing."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common import same, train, weights
from ranks import build as build_trainer
from ranks import collect, on_ranks, relative_error
from spies import OneDevice
from triga.config import recipes
from triga.ragged import Ragged, move, take
from triga.training.reference import Reference
from triga_embodied.vla.checkpoints import statistics
from triga_embodied.vla.robot.transforms import Delta, Gripper, Scale, Select
from updates import check, update
from vlas import FAMILIES, L1, TEXTS, VARIANTS, build, observations


@pytest.fixture(params=VARIANTS)
def variant(request, vla):
    """A recipe file, and its settings."""
    family, *settings = VARIANTS[request.param]
    return [str(vla(family)), *settings]


@torch.no_grad()
def test_a_decision_is_the_same_alone_and_beside_longer_prompts(variant):
    policy, obs, keys = build(*variant), observations(TEXTS), torch.arange(3)
    together = policy.act(obs, keys, 1.0)
    assert together.chunks.shape == (3, policy.robot.chunk, 7) and len(set(together.inputs["prompt"].lengths)) > 1
    for row in keys.split(1):
        alone = policy.act(take(obs, row), row, 1.0)
        torch.testing.assert_close(alone.chunks, together.chunks[row], atol=1e-4, rtol=0)
        torch.testing.assert_close(
            alone.tokens["logprob"], together.tokens["logprob"].view(3, -1)[row][0], atol=5e-4, rtol=0
        )
    assert not torch.equal(policy.act(obs, keys + 3, 1.0).chunks, together.chunks)


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.6])
def test_at_learning_rate_0_sampler_and_trainer_agree(variant, temperature, tmp_path):
    settings = ["optim.lr=0", "optim.epochs=2", "algorithm.ratio=decision", "algorithm.credit=decision"]
    settings += ["algorithm.clip_low=0.005", "algorithm.clip_high=0.005", "env.steps=1", "rollout.group_size=2"]
    (line,) = train(tmp_path, *variant, *settings, f"rollout.temperature={temperature}")
    assert line["logprob_gap"] < 1e-4 and line["clip_fraction"] == 0 and line["grad_norm"] > 0


def test_tokens_are_drawn_from_the_tempered_softmax(vla):
    policy, hidden = build(vla("openvla")), torch.randn(1, 1, 32, generator=torch.Generator().manual_seed(0))
    evenly = (torch.arange(20_000).double()[:, None] + 0.5) / 20_000
    with torch.no_grad():
        shares = policy.sample_bins(hidden, evenly, 1.6).flatten().bincount(minlength=256) / 20_000
        expected = (policy.language_model.lm_head(hidden)[0, 0, 31744:32000] / 1.6).softmax(0)
    torch.testing.assert_close(shares, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_top_k_narrows_the_sampler_and_the_trainer_alike(vla):
    policy, hidden = build(vla("openvla"), "policy.top_k=3"), torch.randn(1, 1, 32)
    drawn = policy.sample_bins(hidden, torch.rand(500, 1).double(), 50.0).unique()
    assert set(drawn.tolist()) == set(policy.language_model.lm_head(hidden)[0, 0, 31744:32000].topk(3).indices.tolist())
    decisions = policy.act(observations(TEXTS), torch.arange(3), 50.0)
    scores = policy.score(decisions.inputs, 50.0, True)
    torch.testing.assert_close(scores["logprob"].values, decisions.tokens["logprob"])
    assert scores["entropy"].values.exp() == pytest.approx(3, abs=0.01)
    unlikely = policy.score(decisions.inputs | {"bins": (decisions.inputs["bins"] + 1) % 256}, 50.0, False)
    assert unlikely["logprob"].values.min() > -2


def test_each_decision_has_a_noisy_step_of_its_own(vla):
    policy = build(vla("pi05"), "policy.cameras=1")
    with torch.no_grad():
        assert set(policy.act(observations(["go"] * 16), torch.arange(16), 1.0).inputs["first"].tolist()) == {0, 1, 2}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openvla, LoRA", "oft, heads", "pi05", "pi05, Flow-Noise, LoRA"])
def test_frozen_layers_run_once_a_frame_and_the_gradient_is_the_same(name, vla):
    family, *settings = VARIANTS[name]
    settings += ["optim.epochs=3", "optim.minibatch_decisions=4", "algorithm.kl_coef=0.1", "optim.eps=1e-4"]
    spec, batch = collect(recipes.load(str(vla(family)), settings))
    decisions, frames, results = len(batch.inputs["frames"]), [], {}
    for room in (8, 0, "half"):
        if room == "half":
            room = sum(column.nbytes for column in trainer.policy.frozen_features(batch.inputs).values()) / 2e9  # noqa: F821
        trainer = build_trainer(recipes.load(str(vla(family)), [*settings, f"trainer.frozen_cache_gb={room}"]), spec)
        before = {name: tensor.detach().clone() for name, tensor in trainer.policy.tensors().items()}
        tower = next(module for module in trainer.policy.modules() if type(module).__name__.endswith("Tower"))
        counted = []
        hook = tower.register_forward_hook(lambda _, inputs, __, counted=counted: counted.append(len(inputs[0])))
        trainer.train_step(batch, 1)
        hook.remove()
        frames.append(sum(counted) // trainer.policy.settings.cameras)
        results[room] = {name: tensor.detach() - before[name] for name, tensor in trainer.policy.tensors().items()}
    assert frames[0] == decisions < frames[2] < frames[1] == 4 * decisions
    assert all(relative_error(moved, results[0]) < 2e-3 for moved in results.values())


def test_with_lora_the_reference_keeps_the_noise_that_rl_started_with(vla):
    policy = build(vla("openvla_oft"), *L1, "policy.lora_rank=2")
    reference = Reference(policy)
    policy.log_std.data += 1
    with reference.policy() as before:
        assert before.log_std.tolist() == [-2.5] * 7
    policy = build(vla("openvla"), "policy.lora_rank=2")
    assert Reference(policy).module is policy


def test_pi0s_critic_trains_nothing_under_it(vla):
    policy = build(vla("pi0"), "policy.cameras=1")
    torch.nn.init.ones_(policy.value_head.mlp[-1].weight)
    policy.act(observations(["go"]), torch.arange(1), 1.0).tokens["value"].sum().backward()
    assert {name.partition(".")[0] for name, p in policy.named_parameters() if p.grad is not None} == {"value_head"}


@pytest.mark.slow
def test_every_variant_gives_one_process_s_update_on_two_ranks(vla, tmp_path):
    work, exact = {}, ["optim.beta1=0", "optim.max_grad_norm=0.05", "optim.eps=1e-4", "optim.lr=1e-4"]
    further = {
        "openvla": ["trainer.gradient_checkpointing=true"],
        "openvla, LoRA": ["algorithm.kl_coef=0.1", "optim.epochs=2"],
        "oft": ["algorithm=grpo", "trainer.microbatch_tokens=1"],
        "oft, L1, LoRA": ["algorithm=sft"],
        "pi0": ["algorithm.kl_coef=0.1", "optim.epochs=2", "trainer.microbatch_tokens=1", "env.steps=1"],
        "pi0, Flow-Noise, whole": ["trainer.gradient_checkpointing=true", "algorithm.entropy_coef=0.1"],
        "pi05": ["algorithm=sft", "optim.epochs=2"],
    }
    for name, (family, *settings) in VARIANTS.items():
        config = recipes.load(str(vla(family)), [*settings, *exact, *further.get(name, ())])
        work[name] = partial(update, config, *collect(config))
    work["pi05"].args[0].trainer.cpu_offload = True
    first, second = on_ranks(2, work, tmp_path)
    for name, (family, *_) in VARIANTS.items():
        config, *rest = work[name].args
        config.trainer.cpu_offload = False
        check(first[name], update(config, *rest), 1e-3)
        assert same(first[name]["after"], second[name]["after"]), family


@pytest.mark.slow
def test_in_bfloat16_frozen_matrices_are_narrow_and_nothing_is_clipped(variant, tmp_path):
    settings = ["trainer.precision=bfloat16", "trainer.max_logprob_gap=0.5", "env.steps=1", "rollout.group_size=2"]
    policy = build(*variant, *settings)
    assert all(p.dtype == torch.float32 for p in policy.parameters() if p.requires_grad or p.dim() == 1)
    assert {p.dtype for m in policy.frozen_modules() for p in m.parameters() if p.dim() == 2} & {
        torch.bfloat16
    } or not policy.frozen_modules()
    (line,) = train(tmp_path, *variant, *settings)
    assert line["clip_fraction"] == 0 and line["grad_norm"] > 0


def test_forward_and_backward_on_meta_mix_no_devices(variant, monkeypatch):
    policy, obs, keys = build(*variant), observations(TEXTS[:2]), torch.arange(2)
    with torch.no_grad():
        decisions = policy.act(obs, keys, 1.0)
        sampled, imitated = (
            policy.to_device(d.inputs, "meta") for d in (decisions, policy.encode(obs, decisions.chunks))
        )
    obs = move(obs, "meta")
    monkeypatch.setattr(Ragged, "of", lambda values, lengths: values)
    policy.to("meta")
    with OneDevice():
        with torch.no_grad():
            chunks = policy.robot.commands(policy.decide(policy.inputs_type(**sampled), keys.to("meta"), 1.0)[0], obs)
            assert policy.imitation_columns(policy.robot.targets(chunks, obs, policy.horizon)).keys() < imitated.keys()
        for inputs in (imitated, sampled):
            sum(column.sum() for column in policy(inputs, 1.0, True).values()).backward()
    tail = "paligemma.model.language_model.layers.1."  # only the critic reads it, and that is detached
    assert all(p.grad.is_meta for name, p in policy.named_parameters() if p.requires_grad and tail not in name)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES[1:3])
def test_a_resumed_run_equals_an_unbroken_one(family, vla, tmp_path):
    settings = ["warmup.episodes=2", "optim.epochs=2", "rollout.horizon=2", "policy.lora_rank=2"]
    unbroken = train(tmp_path / "unbroken", vla(family), *settings, "run.steps=2")
    train(tmp_path / "broken", vla(family), *settings)
    assert train(tmp_path / "broken", vla(family), *settings, "run.steps=2") == unbroken
    assert same(*(weights(tmp_path / name, 2) for name in ("broken", "unbroken")))


@given(st.integers(0, 2**31), st.sampled_from(["quantiles", "extremes", "std"]), st.permutations(range(7)))
def test_every_transform_has_its_inverse(seed, by, order):
    generator = torch.Generator().manual_seed(seed)
    actions, state, rows = (torch.randn(shape, generator=generator).double() for shape in ((2, 3, 4), (2, 8), (50, 4)))
    actions[..., -1] = actions[..., -1].sign()
    scale = Scale(statistics.measure(rows.numpy()) | {"mask": [True, False, True, True]}, by, 1e-8, 4)
    for step in (scale, Delta(seed % 4 + 1), Select(order[:4], 7), Gripper(1), Gripper(-1)):
        torch.testing.assert_close(step(step.inverse(actions, state), state), actions)
    assert torch.equal(scale(actions, state)[..., 1], actions[..., 1])


def test_grippers_by_hand():
    openness, nothing = torch.tensor([[[0.3, 0.0], [0.3, 0.996]]]).double(), torch.zeros(())
    assert Gripper(-1)(openness, nothing)[0, :, 1].tolist() == [1, -1]  # LIBERO closes with +1
    assert Gripper(1)(openness, nothing)[0, :, 1].tolist() == [-1, 1]
