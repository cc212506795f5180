"""How a request to the real vLLM or SGLang ends, or is interrupted.

Each test starts its own engine, and so they cannot stand beside a shared one: SGLang ends every child as it stops.
"""

import asyncio
import copy

import pytest
import torch

from standalone import ENGINES, STOPS, started, write_wide_model

pytestmark = pytest.mark.parametrize("engine", ENGINES)

LONG = tuple(range(3, 93))
NEW_TOKENS = 12
TOLERANCE = 1e-3


def test_stop_strings_end_a_completion_and_a_critics_weights_stay_behind(engine, text, tmp_path):
    stops = [*"abcdefgh", "<turn>"]
    sizes = [f"data.max_prompt_tokens={len(LONG)}", f"rollout.max_new_tokens={NEW_TOKENS}", f"rollout.stop={stops}"]
    with started(text, engine, f"policy.path={write_wide_model(tmp_path)}", "algorithm=ppo", *sizes) as pair:
        pair.update()
        decisions = pair.act([LONG] * 128, 2.0)
        assert pair.gap(decisions, 2.0) < TOLERANCE and "value_head.weight" in pair.policy.tensors()
        completions, strings = decisions.chunks.tuples(), pair.policy.stop_strings
    assert all(strings.length(ids, 0) in (None, len(ids)) for ids in completions)
    early = [ids for ids in completions if len(ids) < NEW_TOKENS and ids[-1] not in STOPS]
    assert all(map(strings.found, early)) and 2 in {ids[-1] for ids in early}


@pytest.mark.parametrize("sleeps", [False, True])
def test_a_completion_that_spans_an_update_has_each_tokens_own_logprob(engine, sleeps, text, tmp_path):
    model = write_wide_model(tmp_path, stops=[1])
    with started(text, engine, f"policy.path={model}", "rollout.max_new_tokens=160") as pair:
        policies = [copy.deepcopy(pair.policy)]
        pair.act([(5, 6, 7)])  # The first request waits for the back end to warm up.

        async def update_in_flight():
            asked = [asyncio.ensure_future(pair.acting([(5, 6, 7 + row)], 0.9)) for row in range(8)]
            while not all(each.done() for each in asked):
                await asyncio.wait(asked, timeout=0.01 * 2**pair.version)
                for call in (pair.engine.pause, pair.engine.sleep, pair.engine.wake) if sleeps else ():
                    await call()
                pair.disturb()
                policies.append(copy.deepcopy(pair.policy))
                await pair.loading()
                await pair.engine.resume()
            return [each.result() for each in asked]

        answers = pair.run(update_in_flight())
    made = answers[0].concat(answers)
    assert any(len(each.tokens["version"].unique()) > 1 for each in answers) and made.lengths.max() <= 160
    for version, policy in enumerate(policies):
        with torch.no_grad():
            gaps = (policy.score(made.inputs, 0.9, entropy=False)["logprob"].values - made.tokens["logprob"]).abs()
        assert (gaps[made.tokens["version"] == version] < TOLERANCE).all() and gaps.max() > 0.1
