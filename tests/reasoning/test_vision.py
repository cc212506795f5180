"""Vision-language models, against transformers' own forward pass on one unpadded sequence at a time."""

import asyncio
import io
import json
from functools import partial

import numpy as np
import pyarrow as arrow
import pyarrow.parquet as parquet
import pytest
import torch
import transformers
from PIL import Image

from common import LLAMA_LIKE, QWEN3_5, VARYING_REWARD, same, train, weights, write_tokenizer
from ranks import collect, on_ranks
from triga import UserError, cli
from triga.config import recipes
from triga.device import Compute
from triga.workers import roles
from triga_reasoning.env.problems import Problems
from triga_reasoning.model import images
from updates import EXACT, check, update

TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}{{ '[@]' if part.type == 'image' else part.text }}{% endfor %}"
    "<turn>{% endfor %}A:"
)
ID = {character: 3 + ord(character) - 32 for character in "[@]~"}
TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32, "patch_size": 4}
TOWERS = {
    "qwen2_5_vl": TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
    "qwen3_vl": TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    "qwen3_5": TOWER | {"num_position_embeddings": 16},
}


def picture(seed, width, height):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)).save(
        file := io.BytesIO(), "PNG"
    )
    return {"bytes": file.getvalue(), "path": None}


@pytest.fixture(params=TOWERS)
def seeing(request, text, tmp_path):
    """A recipe and its settings: a tiny model, on rows with one image, two, and none."""
    folder = tmp_path / "model"
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    marks = {"image_token_id": "@", "video_token_id": "~", "vision_start_token_id": "[", "vision_end_token_id": "]"}
    sizes = LLAMA_LIKE
    if request.param == "qwen3_5":
        sizes, rope = QWEN3_5, rope | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    config = transformers.AutoConfig.for_model(
        request.param,
        text_config=sizes | write_tokenizer(folder, TEMPLATE) | {"rope_parameters": rope},
        vision_config=TOWERS[request.param] | {"initializer_range": 0.2},
        **{name: ID[character] for name, character in marks.items()},
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    sizes = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2, "min_pixels": 64, "max_pixels": 1024}
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "Qwen2VLImageProcessor", **sizes})
    )
    rows = [
        ("<image>angle?", [picture(0, 32, 16)]),
        ("<image>angle?", [picture(1, 32, 16)]),
        ("is <image> like <image>?", [picture(2, 8, 24), picture(3, 64, 64)]),
        ("1+1", []),
    ]
    table = arrow.Table.from_pylist([{"problem": text, "images": files, "answer": "2"} for text, files in rows])
    parquet.write_table(table, tmp_path / "rows.parquet")
    data = [f"data.train={tmp_path / 'rows.parquet'}", "run.eval_every=0", "rollout.groups=4", "rollout.group_size=2"]
    return [str(text), f"policy.path={folder}", *data, "rollout.max_new_tokens=30"]


def test_sampling_and_scoring_match_transformers(seeing):
    config = recipes.load(seeing[0], seeing[1:])
    spec, batch = collect(config)
    policy, expected = roles.build_policy(config, spec, Compute.detect("float32", gpu=False)), []
    inputs, processor = batch.inputs, policy._image_processor.image_processor
    files = inputs["images"].values.split(inputs["images"].lengths.tolist())
    for prompt, completion, row in zip(inputs["prompt"].tuples(), inputs["completion"].tuples(), files, strict=True):
        ids, seen = torch.tensor([prompt + completion[:-1]]), images.unpack(row)
        pixels = {**processor(seen, return_tensors="pt"), "mm_token_type_ids": (ids == ID["@"]).int()} if seen else {}
        logprobs = policy.model(ids, **pixels).logits[0, len(prompt) - 1 :].log_softmax(1)
        expected.append(logprobs[torch.arange(len(completion)), list(completion)])
    assert {row.count(ID["@"]) for row in inputs["prompt"].tuples()} == {8, 3 + 16, 0}
    assert {row.count(ID["@"]) for row in inputs["bare_prompt"].tuples()} == {1, 2, 0}
    assert {row[-1] for row in inputs["completion"].tuples()} & {ID["@"], ID["~"]}  # a placeholder ends a completion
    for actual in (batch.tokens.logprob, policy.score(inputs, 1.0, False)["logprob"].values):
        torch.testing.assert_close(actual, torch.cat(expected), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_a_step_changes_the_weights_and_the_export_keeps_them(seeing, rank, tmp_path):
    settings = [*seeing, f"policy.lora_rank={rank}", "optim.epochs=2"]
    (still,) = train(tmp_path / "still", *settings, "optim.lr=0", "run.steps=1", "algorithm.clip_high=1e-4")
    assert still["logprob_gap"] < 1e-5 and still["clip_fraction"] == 0 < still["grad_norm"]
    third = train(tmp_path / "run", *settings, "run.steps=3")[-1]
    before, after = weights(tmp_path / "run", 1), weights(tmp_path / "run", 2)
    assert not same(before, after)
    assert any("visual" in name and not torch.equal(before[name], after[name]) for name in after) == (rank == 0)
    assert cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "export"), "--step", "2"]) == 0
    again = train(tmp_path / "again", *settings, f"policy.path={tmp_path / 'export'}", "optim.lr=0", "run.steps=3")[-1]
    assert again["entropy"] == pytest.approx(third["entropy"], abs=1e-4) and again["reward"] == third["reward"]


@pytest.mark.long
def test_ranks_with_and_without_images_give_one_processs_gradient(seeing, tmp_path):
    config = recipes.load(seeing[0], [*seeing[1:], *EXACT, "trainer.microbatch_tokens=1"])
    work = partial(update, config, *collect(config))
    check(on_ranks(2, {"step": work}, tmp_path / "ranks")[0]["step"], work())


def test_images_that_cannot_be_used_are_named(seeing, tiny_model):
    def start(*settings):
        asyncio.run(Problems(recipes.load(seeing[0], [*seeing[1:], *settings]), 1).close())

    with pytest.raises(UserError, match=r"rows.parquet:1 has an image.*policy.path is a llama"):
        start(f"policy.path={tiny_model}")
    with pytest.raises(UserError, match=r"image_options.max_pixel is not an option"):
        start("policy.image_options.max_pixel=9")
    with pytest.raises(UserError, match="every prompt is longer"):
        start("policy.image_options.max_pixels=64", "data.max_prompt_tokens=5")


@pytest.mark.parametrize("seeing", ["qwen3_5"], indirect=True)
def test_qwen3_5_gives_the_same_text_without_its_vision_tower(seeing):
    batches = []
    for tower in (True, False):
        config = recipes.load(seeing[0], [seeing[1], f"policy.vision_tower={tower}", "rollout.max_new_tokens=3"])
        if not tower:
            config.data.chat = False
        spec, batch = collect(config)
        batches.append((roles.build_policy(config, spec, Compute.detect("float32", gpu=False)), batch))
    (whole, batch), (text_only, _) = batches
    torch.testing.assert_close(text_only.score(batch.inputs, 1.0, False)["logprob"].values, batch.tokens.logprob)
    assert [any("visual" in name for name in policy.tensors()) for policy in (whole, text_only)] == [True, False]


def test_transparency_becomes_white():
    Image.new("RGBA", (2, 2)).save(file := io.BytesIO(), "PNG")
    assert [image.getpixel((0, 0)) for image in images.unpack(images.pack([file.getvalue()] * 2))] == [(255,) * 3] * 2


@pytest.mark.slow
def test_smolvlm_takes_a_step_on_geometry3k(test_data, tmp_path):
    settings = ["policy.path=HuggingFaceTB/SmolVLM-256M-Instruct", f"data.train={test_data / 'geometry3k'}"]
    settings += ["policy.image_options.do_image_splitting=false", "policy.lora_rank=4", "rollout.groups=1"]
    settings += ["rollout.group_size=2", "run.steps=1", "smoke=true", "reward.processes=0", "data.list_choices=false"]
    (line,) = train(tmp_path, "math_grpo", *settings, VARYING_REWARD)
    assert line["grad_norm"] > 0 and line["logprob_gap"] < 1e-3
    assert any(tensor.any() for name, tensor in weights(tmp_path, 1).items() if "lora_B" in name)
