"""The trainer's gradient, against the objective written out in float64 with plain loops over one whole batch."""

import itertools
import statistics
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batches import make_batch, shapes, token_indices, units
from common import ON_POLICY
from ranks import moments, on_ranks
from triga.config import Config, OptimConfig, TorchTrainerConfig
from triga.device import Compute
from triga.policy import Policy
from triga.ragged import Ragged
from triga.training import sharding
from triga.training.torch_trainer import TorchTrainer

START, NOW, CRITIC = torch.tensor([[0.1, 0.0, -0.1], [0.2, -0.1, 0.1], [0.1, 0.2, -0.1]])


class Linear(Policy):
    max_tokens = 9
    act = encode = None

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(START.clone())
        self.value_head = torch.nn.ParameterDict({"weight": CRITIC.clone()})

    def score(self, inputs, temperature, entropy):
        features = inputs["features"]
        logprob = features.values @ self.weight
        columns = {"logprob": logprob, "value": features.values @ self.value_head["weight"], "entropy": logprob.cos()}
        return {name: Ragged(column, features.offsets) for name, column in columns.items()}


def trainer_gradient(algorithm, batch, budget):
    trainer_config = TorchTrainerConfig(microbatch_tokens=budget, max_logprob_gap=9)
    config = Config(algorithm=algorithm, trainer=trainer_config, optim=OptimConfig(beta1=0.0, max_grad_norm=1e9))
    policy = Linear()
    trainer = TorchTrainer(config, policy, Compute(torch.device("cpu"), torch.float32))
    sharding.put(policy.weight, NOW, 0)  # away from the reference
    trainer.train_step(batch, 1)
    state = moments(trainer)
    return torch.cat([state.get(f"{name}/exp_avg", torch.zeros(3)) for name in ("weight", "value_head.weight")])


def kl(logprob, reference, estimator):
    d = logprob - reference
    return {"k1": d, "k2": d * d / 2, "k3": (-d).exp() - 1 + d}[estimator]


def huber(error, delta):
    return error**2 / 2 if abs(error) < delta else delta * (abs(error) - delta / 2)


def plain_advantages(a, episodes, batch, rewards):
    """Each token's advantage, and (first token, return) for each unit that the critic is trained on."""
    values, credited, returns = batch.tokens.value.tolist(), [], []
    totals = [sum(rewards[t] for t in units(episode, "episode")[0]) for episode in episodes]
    for e, episode in enumerate(episodes):
        if a.grouped:
            group = totals[e // 2 * 2 : e // 2 * 2 + 2]
            advantage = totals[e] - statistics.mean(group)
            if a.advantage == "leave_one_out" and len(group) > 1:
                advantage = totals[e] - group[1 - e % 2]
            elif a.group_std and len(group) > 1:
                advantage /= statistics.stdev(group) + 1e-6
            credited.append((units(episode, "episode")[0], advantage))
            continue
        advantage, following = 0, float(batch.episodes.bootstrap[e])
        for unit in reversed(units(episode, a.credit)):
            reward, value = sum(rewards[t] for t in unit), values[unit[0]]
            if a.critic:
                advantage = reward + a.gamma * following - value + a.gamma * a.gae_lambda * advantage
                returns.append((unit[0], advantage + value))
            else:
                advantage = reward + a.gamma * advantage
            following = value
            credited.append((unit, advantage))
    mean, std = 0, 1
    if a.normalize:
        mean, std = statistics.mean(x for _, x in credited), statistics.pstdev([x for _, x in credited]) + 1e-8
    return {t: (x - mean) / std for unit, x in credited for t in unit}, returns


def plain_gradient(a, shape, batch):
    episodes, features = token_indices(shape), batch.inputs["features"].values.double()
    weight, critic = NOW.double().requires_grad_(), CRITIC.double().requires_grad_()
    logprob, reference, sampled = features @ weight, features @ START.double(), batch.tokens.logprob.double()
    old = sampled if a.importance_cap is None else logprob.detach()

    def aggregate(level, term):
        terms = [[term(unit) for unit in units(episode, level)] for episode in episodes]
        if a.aggregation == "episode_mean":
            return sum(sum(row) / len(row) for row in terms) / len(terms)
        count = sum(map(len, terms)) if a.aggregation == "mean" else Linear.max_tokens * sum(map(len, episodes))
        return sum(map(sum, terms)) / count

    def surrogate(unit):
        length, advantage = len(unit) if a.ratio_per_token else 1, advantages[unit[0]]
        ratio = ((logprob - old)[unit].sum() / length).exp()
        gain = min(ratio * advantage, ratio.clamp(1 - a.clip_low, 1 + a.clip_high) * advantage)
        if a.surrogate == "cispo":
            gain = ratio.detach().clamp(1 - a.clip_low, 1 + a.clip_high) * advantage * ratio.log()
        elif a.surrogate == "sapo":
            tau = a.sapo_tau_positive if advantage > 0 else a.sapo_tau_negative
            gain = advantage * 4 / tau / (1 + (tau * (1 - ratio)).exp())
        elif a.surrogate == "gmpo":
            sign, moved = (1 if advantage > 0 else -1), (logprob - old)[unit]
            held = sign * torch.minimum(sign * moved, sign * moved.clamp(-a.clip_low, a.clip_high))
            gain = advantage * (held.sum() / length).exp()
        elif a.dual_clip and advantage < 0:
            gain = max(gain, a.dual_clip * advantage + 0 * ratio)
        return -gain * min(((old - sampled)[unit].sum() / length).exp(), a.importance_cap or 1)

    rewards = [0.0] * len(features)
    actions = [action for episode in episodes for action in units(episode, "action")]
    for action, reward in zip(actions, batch.actions.reward.tolist(), strict=True):
        rewards[action[-1]] = reward
    if a.kl_in == "reward":
        rewards = (torch.tensor(rewards).double() - a.kl_coef * kl(old, reference, a.kl_estimator)).tolist()
    if a.imitates:
        loss = aggregate("token", lambda unit: -logprob[unit[0]])
    else:
        advantages, returns = plain_advantages(a, episodes, batch, rewards)
        if not batch.actions.reward.any():
            advantages = dict.fromkeys(advantages, 0.0)
        loss = aggregate(a.ratio, surrogate)
        for token, target in returns:
            value, before = features[token] @ critic, float(batch.tokens.value[token])
            held = before + (value - before).clamp(-a.value_clip, a.value_clip) if a.value_clip else value
            worse = max(huber(value - target, a.huber_delta), huber(held - target, a.huber_delta))
            own = next(units(episode, a.credit) for episode in episodes if token in units(episode, "episode")[0])
            count = len(own) * len(episodes) if a.aggregation == "episode_mean" else len(returns)
            loss = loss + a.value_coef * worse / count
    if a.kl_in == "loss":
        loss = loss + a.kl_coef * aggregate("token", lambda unit: kl(logprob, reference, a.kl_estimator)[unit[0]])
    loss = loss - a.entropy_coef * aggregate("token", lambda unit: logprob[unit[0]].cos())
    return torch.cat(torch.autograd.grad(loss + 0 * critic.sum(), (weight, critic))).float()


def choice(*options):
    return st.sampled_from(options)


algorithms = st.builds(
    replace,
    choice(*ON_POLICY.values()),
    ratio=choice("token", "action", "decision"),
    credit=choice("token", "action", "decision"),
    surrogate=choice("ppo", "ppo", "cispo", "gmpo", "sapo"),
    ratio_per_token=st.booleans(),
    normalize=st.booleans(),
    aggregation=choice("mean", "episode_mean", "constant"),
    gamma=choice(0.7, 1.0),
    dual_clip=choice(None, 1.1),
    importance_cap=choice(None, 1.1),
    kl_coef=choice(0.0, 0.3),
    kl_in=choice("loss", "reward"),
    kl_estimator=choice("k1", "k2", "k3"),
    entropy_coef=choice(0.0, 0.2),
    value_coef=choice(0.5, 1.0),
    value_clip=choice(None, 0.2),
    huber_delta=choice(0.5, 10.0),
).filter(lambda algorithm: not list(algorithm.validate()))


@pytest.mark.slow
@settings(max_examples=500)
@given(algorithms, shapes, st.integers(0, 99), st.integers(1, 100))
def test_any_options_and_any_micro_batch_budget(algorithm, shape, seed, budget):
    batch = make_batch(shape, seed)
    expected = plain_gradient(algorithm, shape, batch)
    torch.testing.assert_close(trainer_gradient(algorithm, batch, budget), expected, rtol=1e-4, atol=1e-5)


RANK_SHAPES = [
    [[[2]], [[1, 3]], [[3]], [[1], [2, 2]], [[1]], [[3, 1], [1]], [[2]]],  # does not divide
    [[[2, 1]]],  # fewer rows than ranks
    [[[2]], [[1]], [[3]], [[1, 2]]],  # a flat group, which leaves some ranks nothing to learn from
]
RANK_ALGORITHMS = [*ON_POLICY.values(), replace(ON_POLICY["ppo"], kl_coef=0.3, importance_cap=1.1, entropy_coef=0.2)]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_any_number_of_ranks(ranks, tmp_path):
    cases = list(itertools.product(RANK_ALGORITHMS, RANK_SHAPES))
    work = {n: partial(trainer_gradient, a, make_batch(shape), budget=9) for n, (a, shape) in enumerate(cases)}
    expected = [plain_gradient(algorithm, shape, make_batch(shape)) for algorithm, shape in cases]
    assert all(gradient.abs().max() > 1e-3 for gradient in expected[:: len(RANK_SHAPES)])
    for gradients in on_ranks(ranks, work, tmp_path):
        torch.testing.assert_close(list(gradients.values()), expected, rtol=1e-4, atol=1e-5)
