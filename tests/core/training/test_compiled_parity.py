"""`policy.compile=true` against the plain path. With the real compiler: bash tests/run.sh long"""

from functools import partial

import pytest
import torch

from compiled_path import CASES, check, live, prepare
from ranks import on_ranks, relative_error
from updates import update


@pytest.mark.long
@pytest.mark.parametrize(
    "case", ["llama, critic", "llama, LoRA", "deepseek_v3", "gpt2", "openvla", "pi0", "mlp", "mlp, flow"]
)
def test_traced_graphs_decide_and_train_as_plain_code_does(case, traced, request, tmp_path):
    plain, compiled, data = prepare(case, request, tmp_path)
    result = live(compiled, *data, tmp_path / "compiled")
    check(result, live(plain, *data, tmp_path / "plain"))
    assert result["compilations"] > 0


def update_with_a_compiler_on_rank_0_only(config, spec, batch):
    def broken(*args, **kwargs):
        raise RuntimeError("no compiler on this node")

    torch.compile = lambda function, **options: broken if torch.distributed.get_rank() else function
    return update(config, spec, batch)


@pytest.mark.slow
def test_if_compiling_fails_on_one_rank_all_stay_in_step(request, tmp_path):
    plain, compiled, (spec, batch, _) = prepare("llama", request, tmp_path, "trainer.microbatch_tokens=60")
    work = {"mixed": partial(update_with_a_compiler_on_rank_0_only, compiled, spec, batch)}
    for rank in on_ranks(2, work, tmp_path / "ranks"):
        assert relative_error(rank["mixed"]["gradient"], update(plain, spec, batch)["gradient"]) < 1e-4


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_compiled_code_decides_and_trains_as_plain_code_does_also_on_two_ranks(case, request, tmp_path):
    torch._dynamo.reset()
    plain, compiled, data = prepare(case, request, tmp_path)
    expected = live(plain, *data, tmp_path / "plain")
    alone = live(compiled, *data, tmp_path / "compiled")
    ranks = on_ranks(2, {case: partial(live, compiled, *data, tmp_path / "sharded")}, tmp_path / "ranks")
    for result in (alone, *(rank[case] for rank in ranks)):
        check(result, expected)
        assert result["compilations"] > 0 and result["sharded"] == (result is not alone)
