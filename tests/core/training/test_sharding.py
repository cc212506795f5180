"""FSDP2 over gloo, against the same trainer in one process."""

import ctypes
import gc
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from common import same, write_model
from ranks import build, collect, on_ranks, relative_error
from triga import RunError, UserError
from triga.config import recipes
from triga.training import store
from triga.weights import pack, unpack
from updates import EXACT, SEVEN, check, update

TWO = ["rollout.groups=1", "rollout.group_size=2"]
CASES = {
    "robot": ("robot", *SEVEN),
    "robot, one row": ("robot", "rollout.groups=1", "rollout.group_size=1", "env.chunk=5"),
    "robot, replicas": ("robot", *SEVEN, "algorithm=grpo", "algorithm.kl_coef=0.1", "trainer.shard_size=1"),
    "text": ("text", *SEVEN),
    "text, two rows": ("text", *TWO, "rollout.max_new_tokens=20"),
    "text, critic, offloaded": ("text", *SEVEN, "algorithm=ppo", "trainer.cpu_offload=true", "algorithm.kl_coef=0.1"),
    "text, LoRA": (
        "text",
        *SEVEN,
        "policy.lora_rank=2",
        "algorithm.kl_coef=0.1",
        "trainer.gradient_checkpointing=true",
    ),
    "text, tied weights": ("text", *SEVEN, "gpt2"),
    "text, experts": ("text", *SEVEN, "qwen3_moe", "trainer.gradient_checkpointing=true"),
    "text, no attention": ("text", *SEVEN, "mamba", "policy.lora_rank=2"),
}
NARROWED = {"llama": "text", "gpt2": "text, tied weights", "experts": "text, experts", "LoRA": "text, LoRA"}


@pytest.fixture(scope="module")
def cases(robot, text, tmp_path_factory):
    """For each case, the arguments of `update` under FSDP, and in one plain process."""
    made = {}
    for name, (workload, *settings) in CASES.items():
        models = [write_model(tmp_path_factory.mktemp(s), s) for s in settings if "=" not in s]
        settings = [*EXACT, *(s for s in settings if "=" in s), *(f"policy.path={model}" for model in models)]
        recipe = str({"robot": robot, "text": text}[workload])
        plain = recipes.load(recipe, [*settings, "trainer.cpu_offload=false"])
        data = collect(plain)
        made[name] = (recipes.load(recipe, settings), *data), (plain, *data)
    return made


@pytest.fixture(scope="module")
def results(cases, tmp_path_factory):
    """Step 1 on two ranks, which save it; and on three, step 1 and from that checkpoint step 2."""
    folder = tmp_path_factory.mktemp("ranks")
    first = {name: partial(update, *sharded, save=folder / name) for name, (sharded, _) in cases.items()}
    two = on_ranks(2, first, folder / "2")
    work = {(name, 1): partial(update, *sharded) for name, (sharded, _) in cases.items()}
    work |= {(name, 2): partial(update, *sharded, step=2, load=folder / name) for name, (sharded, _) in cases.items()}
    return folder, two, on_ranks(3, work, folder / "3")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_one_update_is_the_same_on_one_two_and_three_ranks(case, cases, results):
    _, two, three = results
    expected = update(*cases[case][1])
    rows = len(cases[case][1][2].decisions.num_actions)
    assert rows < 3 if "row" in case else rows % 2 or rows % 3
    for rank in (*(rank[case] for rank in two), *(rank[case, 1] for rank in three)):
        check(rank, expected)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_from_two_ranks_resumes_on_one_and_on_three(case, cases, results, tmp_path):
    folder, two, three = results
    resumed = update(*cases[case][1], step=2, load=folder / case)
    assert same(resumed["before"], two[0][case]["after"])
    check(three[0][case, 2], resumed)
    update(*cases[case][1], save=tmp_path)
    unbroken = update(*cases[case][1], step=2, load=tmp_path)
    change = [{name: run["after"][name] - run["before"][name] for name in run["after"]} for run in (resumed, unbroken)]
    assert relative_error(*change) < 1e-2  # which it is not without Adam's moments


def test_a_missing_shard_is_named(cases, results, tmp_path):
    for file in (results[0] / "robot").glob("*.1-of-2.*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    with pytest.raises(RunError, match=r"is damaged.*policy\.2-of-2"):
        update(*cases["robot"][1], load=tmp_path)


@contextmanager
def peak_bytes(peaks, name):
    """How far this process's own memory rises. Mapped files do not count: they are the system's cache."""

    def private():
        info = process.memory_info()
        return info.rss - info.shared

    def sample():
        while not done.wait(0.0005):
            peaks[name] = max(peaks[name], private() - start)

    process, done, peaks[name] = psutil.Process(), threading.Event(), 0
    gc.collect()
    start = private()
    threading.Thread(target=sample).start()
    yield
    done.set()


def measure(warm, config, spec, folder):
    ctypes.CDLL(None).mallopt(-3, 2**16)  # M_MMAP_THRESHOLD: what is freed is given back at once
    build(warm, spec)  # for the imports
    peaks = {}
    with peak_bytes(peaks, "build"):
        trainer = build(config, spec)
    with peak_bytes(peaks, "save"):
        trainer.save(folder)
    torch.distributed.barrier()
    with peak_bytes(peaks, "restore"):
        trainer.restore(folder, resume=True)
    with peak_bytes(peaks, "sync"):
        for bucket in trainer.weights():
            pack(bucket)
            bucket.clear()
    return peaks


def narrow_copies(config, spec, batch):
    """The bfloat16 casts of the layers' weights that are still alive at the end of a forward pass."""
    trainer, casts, alive = build(config, spec), [], []

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if operator is torch.ops.aten._to_copy.default and result.shape == (48, 32):
                casts.append(StorageWeakRef(result.untyped_storage()))
            return result

    def score(*args, score=trainer.policy.score):
        with Casts():
            scores = score(*args)
        alive.extend(cast for cast in casts if not cast.expired())
        return scores

    trainer.policy.score = score
    trainer.train_step(batch, 1)
    return len(alive)


def refused(config, spec):
    with pytest.raises(UserError) as error:
        build(config, spec)
    return str(error.value)


@pytest.mark.long
def test_four_ranks_shard_two_by_two_and_none_holds_the_whole_model(cases, text, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 32}
    large = write_model(tmp_path / "large", sizes=sizes, dtype=torch.bfloat16, shard="40MB")
    whole = 2 * sum(file.stat().st_size for file in large.glob("*.safetensors"))  # in float32
    lacking = write_model(tmp_path / "lacking") / "model.safetensors"
    save_file({key: tensor for key, tensor in load_file(lacking).items() if key != "model.norm.weight"}, lacking)

    (_, spec, batch), plain = cases["text"]
    hybrid = recipes.load(str(text), [*EXACT, *SEVEN, "trainer.shard_size=2"])
    bounded = recipes.load(str(text), [f"policy.path={large}", "trainer.bucket_mb=16"])
    narrow = {name: cases[case][0][0] for name, case in NARROWED.items()}
    narrow = {name: replace(c, trainer=replace(c.trainer, precision="bfloat16")) for name, c in narrow.items()}
    work = {
        "hybrid": partial(update, hybrid, spec, batch, save=tmp_path / "hybrid"),
        "memory": partial(measure, hybrid, bounded, spec, tmp_path),
        "copies": partial(narrow_copies, narrow["llama"], spec, batch),
        "lacking": partial(refused, recipes.load(str(text), [f"policy.path={lacking.parent}"]), spec),
    }
    work |= {name: partial(update, config, *cases[NARROWED[name]][0][1:]) for name, config in narrow.items()}
    assert narrow_copies(narrow["llama"], spec, batch) > 0  # as in one process, where they cost no more than a gather
    for rank in on_ranks(4, work, tmp_path / "ranks"):
        check(rank["hybrid"], update(*plain))
        assert 0.2 < rank["memory"].pop("build") / whole < 0.45
        assert max(rank["memory"].values()) < 1.5 * 16 * 2**20 < whole / 8, rank["memory"]
        assert rank["copies"] == 0
        for name, case in NARROWED.items():
            assert relative_error(rank[name]["gradient"], update(*cases[case][1])["gradient"]) < 0.15, name
        assert "1 missing, such as model.model.norm.weight" in rank["lacking"]
    assert len(list((tmp_path / "hybrid").glob("policy.*-of-2.safetensors"))) == 2
    assert same(update(*plain, step=2, load=tmp_path / "hybrid")["before"], rank["hybrid"]["after"])


dtypes = st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool])
tables = st.dictionaries(st.text("ab./é", min_size=1), st.tuples(dtypes, st.lists(st.integers(0, 3), max_size=2)))


@given(tables)
def test_any_tensors_survive_a_file_and_a_packed_bucket(tmp_path_factory, table):
    torch.manual_seed(0)
    original = {name: (9 * torch.rand(shape)).to(dtype).t() for name, (dtype, shape) in table.items()}
    path = tmp_path_factory.getbasetemp() / "any.safetensors"
    store.write(path, original)
    torch.testing.assert_close(load_file(path), original, rtol=0, atol=0)
    if original:
        torch.testing.assert_close(unpack(*pack(original)), original, rtol=0, atol=0)
