"""The real vLLM and SGLang, against the trainer's own policy."""

from unittest.mock import AsyncMock

import pytest
import torch

from standalone import ENGINES, STOPS, started, write_wide_model
from triga import seeds
from triga.ragged import Ragged
from triga.truncation import Truncation

LONG = tuple(range(3, 93))
"""Several of a prefix cache's blocks, and as long as a prompt may be."""
PROMPTS = [(5, 6, 7)] * 4 + [LONG] * 8 + [(9,)]
NEW_TOKENS = 12
TOLERANCE = 1e-3


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module", params=["full", "lora"])
def pair(request, engine, text, tmp_path_factory):
    lora = request.param == "lora"
    model = write_wide_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=not lora)
    sizes = [f"data.max_prompt_tokens={len(LONG)}", f"rollout.max_new_tokens={NEW_TOKENS}"]
    adapters = ["policy.lora_rank=4", "policy.lora_alpha=12"] * lora
    with started(text, engine, f"policy.path={model}", *sizes, *adapters) as pair:
        yield pair


def test_parity_with_the_trainer_before_and_after_an_update(pair):
    for _ in range(3):
        for temperature in (0.6, 1.0, 1.6):
            decisions = pair.act(PROMPTS, temperature)
            assert pair.gap(decisions, temperature) < TOLERANCE and decisions.version == pair.version
        pair.update()
        assert pair.gap(decisions, temperature) > 1


def test_samples_follow_the_tempered_distribution_whatever_the_generation_config(pair):
    count, temperature = 400, 1.6
    first = torch.tensor([ids[0] for ids in pair.act([(5, 6, 7)] * count, temperature).chunks.tuples()])
    with torch.no_grad():
        chances = (pair.policy.model(torch.tensor([(5, 6, 7)])).logits[0, -1] / temperature).softmax(0)
    order = chances.argsort()
    found = first.bincount(minlength=len(chances)) / count
    assert (found - chances)[order].cumsum(0).abs().max() < 0.1  # Kolmogorov's bound at one in a thousand


def test_every_stop_id_ends_a_completion_and_is_part_of_it(pair):
    completions = pair.act([LONG] * 192, 2.0).chunks.tuples()
    assert all(not set(ids[:-1]) & set(STOPS) for ids in completions)
    assert {ids[-1] for ids in completions if len(ids) < NEW_TOKENS} == set(STOPS)
    assert max(map(len, completions)) == NEW_TOKENS


def test_top_k_and_top_p_narrow_the_samples(pair):
    with torch.no_grad():
        chances, order = pair.policy.model(torch.tensor([(5, 6, 7)])).logits[0, -1].softmax(0).sort(descending=True)
    for truncation, kept in ((Truncation(top_k=3), 3), (Truncation(top_p=float(chances[0] + chances[1] / 2)), 2)):
        drawn = pair.act([(5, 6, 7)] * 60, truncation=truncation).chunks.tuples()
        assert {ids[0] for ids in drawn} == set(order[:kept].tolist())


def test_a_key_decides_its_completion_in_any_batch(pair):
    keys = seeds.key(7, torch.arange(len(PROMPTS)))
    whole = pair.act(PROMPTS, keys=keys).chunks.tuples()
    assert pair.act(PROMPTS[:5][::-1], keys=keys[:5].flip(0)).chunks.tuples() == whole[:5][::-1]
    assert len(set(whole[4:12])) > 4


def test_temperature_zero_takes_the_most_likely_tokens(pair):
    decisions = pair.act(PROMPTS, 0.0)
    with torch.no_grad():
        expected = pair.policy.act(decisions.inputs, torch.arange(len(PROMPTS)), 0.0)
    assert decisions.chunks.tuples() == expected.chunks.tuples()


def test_a_groups_prompt_is_cached_until_new_weights_come(pair, monkeypatch):
    """Left in the cache, it shows the old weights. A new adapter has a new name, and so never meets it."""
    pair.act([LONG])
    with monkeypatch.context() as patch:
        patch.setattr(pair.engine._backend, "clear_cache", AsyncMock())
        pair.update()
    stale = pair.gap(pair.act([LONG] * 4)) > 0.1
    pair.run(pair.loading())
    assert stale != ("lora" in next(iter(pair.policy.tensors())))
    assert pair.gap(pair.act([LONG] * 4)) < TOLERANCE


def test_a_cached_prompt_is_fresh_after_sleep_and_an_update(pair):
    """In the runner's order, which has an engine sleep again before it has decided anything."""
    before = pair.act(PROMPTS)
    pair.run(pair.engine.sleep())
    pair.run(pair.engine.wake())
    pair.update()
    pair.run(pair.engine.sleep())
    pair.run(pair.engine.wake())
    assert pair.gap(pair.act(PROMPTS)) < TOLERANCE and pair.gap(before) > 1


def test_an_experts_answer_is_encoded_with_the_whole_observation(pair):
    obs = pair.act(PROMPTS[:2]).inputs | {"other": torch.ones(2)}
    chunks = Ragged.of(torch.tensor([4, 5, 1]), torch.tensor([1, 2]))
    decisions = pair.run(pair.engine.encode(obs, chunks))
    assert decisions.inputs == obs | {"completion": chunks} and decisions.lengths.tolist() == [1, 2]
