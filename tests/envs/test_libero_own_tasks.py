"""A BDDL file of the user's own, as a task of LIBERO."""

import json
from functools import partial

import numpy as np
import pytest

from common import triga
from driving import apart, hosted, same
from triga import UserError
from triga_envs.adapters import libero
from triga_envs.adapters.libero import tasks
from triga_envs.host.rules import Rules

TASK = """
; The milk starts on the left. (:language this is only a comment)
(define (problem LIBERO_Tabletop_Manipulation)
  (:domain robosuite)
  (:language Pack the milk
             for the café)
  (:regions
    (left (:target main_table) (:ranges ((-0.1 -0.2 0.0 -0.1))))
    (right (:target main_table) (:ranges ((-0.02 0.2 0.02 0.24))))
    (contain_region (:target basket_1)))
  (:fixtures main_table - table)
  (:objects milk_1 - milk basket_1 - basket)
  (:obj_of_interest milk_1 basket_1)
  (:init (On milk_1 main_table_left) (On basket_1 main_table_right))
  (:goal (And (In milk_1 basket_1_contain_region))))
"""


def write(folder, text=TASK, name="pack.bddl", **options):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(text, **{"encoding": "utf-8"} | options)
    return str(folder / name)


@pytest.mark.slow
def test_it_runs_as_windows_saves_it_with_drawn_starts_and_an_expert(tmp_path):
    file = write(tmp_path / "tasks, new + old", encoding="utf-8-sig", newline="\r\n")
    with hosted(partial(libero.make, file, image_size=32, wrist_camera=False), Rules(300)) as driver:
        first, other, again = (driver.reset({0: (0, seed)})[0] for seed in (0, 1, 0))
        _, step = driver.run(driver.env.demonstrate(np.arange(1)))
    assert list(driver.env.spec.tasks) == ["pack"] and first["instruction"] == "Pack the milk for the café"
    assert same(first, again) and not same(first["image"], other["image"]) and step.success[0]


@pytest.mark.slow
def test_it_is_evaluated_beside_a_task_of_the_benchmark(tmp_path):
    settings = [f"env.id=object/0+{write(tmp_path)}", "env.max_steps=2", "env.num_envs=1", "eval.episodes=2"]
    result = triga("eval", "libero_ppo_smallvla", *settings, "eval.record=0", cwd=tmp_path, check=True)
    report = json.loads(result.stdout)
    assert report["tasks"] == report["episodes"] == 2
    (stored,) = tmp_path.glob("runs/**/eval/step_0.json")
    assert "pack" in [episode["task"] for episode in json.loads(stored.read_text())["episodes"]]


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    for selection, cause in [
        (f"{tmp_path}/absent.bddl", "there is no file .*absent.bddl"),
        (write(tmp_path, name="wide.bddl", encoding="utf-16"), "wide.bddl is not UTF-8"),
        (write(tmp_path, "", name="empty.bddl"), "empty.bddl has no instruction"),
        (f"{write(tmp_path / 'a')}+{write(tmp_path / 'b')}", "two files are called pack.bddl"),
    ]:
        with pytest.raises(UserError, match=cause):
            tasks.select(selection)


MISTAKES = {
    ("Tabletop_Manipulation", "Tabletop_Manipulaton"): "Did you mean libero_tabletop_manipulation",
    ("milk_1 - milk", "milk_1 - juice_box"): "does not know 'juice_box'",
    ("(In milk_1", "(In milk_2"): "does not know 'milk_2'",
    ("(:goal (And (In milk_1 basket_1_contain_region)))", ""): "has no :goal",
    ("(On milk_1 main_table_left)", ""): "gives milk_1 no place",
    ("milk_1 main_table_left", "milk_1 main_table_lft"): "Did you mean main_table_left",
    ("(In milk_1 basket_1_contain_region)", "(On milk_1 main_table_left)"): "already holds",
    ("(In milk_1 basket_1_contain_region)", "(Or (On milk_1 basket_1) (Up milk_1))"): "only an And of plain",
    ("(:obj_of_interest milk_1 basket_1)", ""): "env.reach_reward needs an :obj_of_interest",
    ("Pack the milk", "Pack (gently) the milk"): "brackets in the :language line",
    ("(:domain robosuite)", "(:domain robosuite"): "cannot build",
}


def refusals(files):
    messages = []
    for file in files:
        with pytest.raises(UserError) as refusal:
            libero.make(file, reach_reward=1)
        messages.append(str(refusal.value))
    return messages


@pytest.mark.slow
def test_a_mistake_in_a_file_is_named_before_any_episode(tmp_path):
    files = [write(tmp_path, TASK.replace(*change), f"{index}.bddl") for index, change in enumerate(MISTAKES)]
    for message, cause in zip(apart(refusals, files), MISTAKES.values(), strict=True):
        assert cause in message
