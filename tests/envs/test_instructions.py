"""`env.instructions`, and the recipes whose checkpoints need it."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import toy
from common import write_rows
from driving import rows
from triga import UserError, builders
from triga.config import recipes
from triga_embodied.simulators import instructions
from triga_envs import Starts
from triga_envs.host.rules import Rules
from triga_envs.host.slots import Slots

TASKS, TEXTS = ["door-open-v3", "reach-v3"], ["Öffne die Tür", "Reach a goal"]
NAMED = {"reach-v2": TEXTS[1], "push-v2": "Push it", "Door_Open": TEXTS[0]}
FORMS = {
    "config.json": lambda path: path.write_text(json.dumps({"TASK_DESCRIPTIONS": NAMED, "OTHER": {}})),
    "notepad.json": lambda path: path.write_text(json.dumps(NAMED, ensure_ascii=False), "utf-8-sig"),
    "named.jsonl": lambda path: write_rows(path, [{"task_name": name, "task": text} for name, text in NAMED.items()]),
    "tasks.jsonl": lambda path: write_rows(path, [{"task_index": n, "task": TEXTS[n]} for n in (1, 0)]),
    "tasks.parquet": lambda path: parquet.write_table(
        pa.table({"task_index": [0, 1], "__index_level_0__": TEXTS}), path
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_task_is_observed_with_its_text_from_the_file(name, tmp_path):
    FORMS[name](tmp_path / name)
    config = recipes.load("metaworld_ppo_pi0", [f"env.instructions={tmp_path / name}"])
    simulators = {slot: toy.Signal() for slot in (0, 1)}
    for simulator in simulators.values():
        simulator.tasks = TASKS
    slots = Slots(simulators, Rules(instructions=builders.env(config).rules().instructions))
    obs = slots.reset(np.arange(2), Starts(np.array([1, 0]), np.zeros(2, int), {}))
    assert [row["instruction"] for row in rows(obs)] == TEXTS[::-1]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("{", "cannot be read"),
        ('["go"]', "does not give a text for each task"),
        ('{"reach": " "}', "does not give a text for each task"),
        ('{"reach": "go"}', "no text for 1 of the 2 tasks, such as door-open-v3"),
        ('[{"task_index": 0, "task": "go"}]', "numbers 1 texts and names no task, but env.id has 2"),
    ],
)
def test_a_file_that_does_not_cover_the_tasks_is_refused(contents, message, tmp_path):
    (tmp_path / "texts.json").write_text(contents)
    with pytest.raises(UserError, match=message):
        instructions.read_instructions(str(tmp_path / "texts.json")).of(TASKS)


@pytest.mark.parametrize("recipe", ["metaworld_ppo_pi0", "behavior_ppo_openvla_oft"])
def test_a_recipe_is_refused_when_its_checkpoint_would_get_other_wording(recipe):
    with pytest.raises(UserError, match=r"trained on other instructions.*Set env\.instructions to"):
        builders.env(recipes.load(recipe)).rules()
    assert builders.env(recipes.load(recipe, ["run.allow=[instructions]"])).rules().instructions is None
