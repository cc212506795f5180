import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batches import make_batch, shapes, token_indices, units
from triga import seeds
from triga.batch import LEVELS, Batch
from triga.ragged import Ragged, concat, segment_sum
from triga.rollout.schedule import evaluation_episodes, training_episodes
from triga.stored_inputs import Workload
from triga.training import split
from triga_envs import Spec

rows = st.lists(st.lists(st.integers(0, 9), max_size=4).map(tuple), min_size=1, max_size=6)


def ragged(lists):
    values = torch.tensor([value for row in lists for value in row], dtype=torch.int64)
    return Ragged.of(values, torch.tensor([len(row) for row in lists]))


@given(rows, rows, st.data())
def test_ragged_rows_behave_like_lists(first, second, data):
    both = concat([{"x": ragged(first)}, {}, {"x": ragged(second)}])["x"]
    assert both.tuples() == first + second
    chosen = data.draw(st.lists(st.integers(0, len(both) - 1)))
    assert both[torch.tensor(chosen, dtype=torch.int64)].tuples() == [(first + second)[row] for row in chosen]
    assert both[both.lengths > 1].tuples() == [row for row in first + second if len(row) > 1]
    assert both.head(both.lengths // 2).tuples() == [row[: len(row) // 2] for row in first + second]


@given(shapes, st.sampled_from(LEVELS))
def test_a_sum_to_any_level_is_a_segment_sum(shape, level):
    batch = make_batch(shape)
    expected = [sum(unit) for episode in token_indices(shape) for unit in units(episode, level)]
    assert segment_sum(torch.arange(len(batch.tokens.logprob)), batch.offsets(level)).tolist() == expected


@given(shapes, st.data())
def test_selecting_episodes_keeps_all_their_levels_together(shape, data):
    batch = make_batch(shape)
    order = data.draw(st.permutations(range(len(shape))))
    shuffled = Batch.concat([batch.select(torch.tensor([episode])) for episode in order])
    tokens = [token for episode in order for token in units(token_indices(shape)[episode], "episode")[0]]
    assert torch.equal(shuffled.tokens.logprob, batch.tokens.logprob[tokens])
    assert torch.equal(shuffled.inputs["features"].values, batch.inputs["features"].values[tokens])
    assert torch.equal(shuffled.select(torch.tensor(order).argsort()).actions.reward, batch.actions.reward)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(1, 90))
def test_micro_batches_cover_every_decision_once_within_the_budget(costs, budget):
    runs = [run.tolist() for run in split.microbatches(torch.tensor(costs), budget)]
    assert [index for run in runs for index in run] == list(range(len(costs)))
    assert all(len(run) * max(costs[index] for index in run) <= budget for run in runs if len(run) > 1)


@given(st.lists(st.tuples(st.integers(1, 40), st.booleans(), st.integers(0, 2)), min_size=1), st.integers(1, 9))
def test_ranks_get_near_equal_costs_of_each_kind_and_whole_sequences(decisions, ranks):
    costs, continues, kinds = torch.tensor(decisions).T
    owners = split.owners(Workload(costs, continues.bool()), kinds, ranks)
    sequences = (1 - continues).cumsum(0)
    for kind in kinds.unique():
        own = kinds == kind
        assert all(len(owners[own & (sequences == number)].unique()) <= 1 for number in sequences)
        totals, largest = owners[own].bincount(costs[own], ranks), sequences[own].bincount(costs[own]).max()
        assert len(totals) == ranks and (totals - totals.mean()).abs().max() <= largest


def test_a_micro_batch_ends_between_groups_unless_one_is_too_large():
    groups = torch.tensor([0, 0, 0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2])
    runs = split.microbatches(torch.ones_like(groups), 5, groups)
    assert [groups[run].tolist() for run in runs] == [[0] * 3, [1] * 3, [2] * 5, [2] * 2]


@given(st.integers(1, 50), st.integers(1, 60))
def test_mini_batches_are_a_near_equal_partition(count, size):
    parts = split.minibatches(count, size, seeds.key(1))
    assert sorted(torch.cat(parts).tolist()) == list(range(count))
    assert max(map(len, parts)) <= min(size, min(map(len, parts)) + 1)


def test_keys_are_splitmix64():
    assert int(seeds.key(0)) % 2**64 == 0xE220A8397B1DCDAF  # its first output from a state of 0


def test_draws_are_standard_normal_and_independent_across_keys():
    draws = seeds.normal(seeds.key(torch.arange(2000)), 50)
    assert (float(draws.mean()), float(draws.std())) == pytest.approx((0, 1), abs=0.01)
    assert abs(float((draws[1:] * draws[:-1]).mean())) < 0.01
    assert abs(float((draws[:, 1:] * draws[:, :-1]).mean())) < 0.01


def test_groups_share_a_start_and_each_epoch_visits_every_task_once():
    spec = Spec(list("abcdefg"), train=range(5), eval=range(5, 7), eval_episodes=2)
    table = {name: column.view(10, 3) for name, column in training_episodes(spec, 0, 3, torch.arange(30)).items()}
    assert all((table[name] == table[name][:, :1]).all() for name in ("task", "seed", "group"))
    assert len(table["key"].unique()) == 30 and len(table["seed"].unique()) == 10
    first, second = table["task"][:, 0].view(2, 5).tolist()
    assert sorted(first) == sorted(second) == list(range(5)) and first != second
    held_out = evaluation_episodes(spec, 1000)
    assert set(held_out["task"].tolist()) == {5, 6} and held_out["seed"].max() < table["seed"].min()


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=4))
def test_a_key_is_the_same_from_numbers_as_from_tensors(parts):
    assert torch.equal(seeds.key(*parts), seeds.key(*map(torch.tensor, parts)))
