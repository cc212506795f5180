"""The examples for verifiers, reasoning-gym and OpenEnv, and verl's own tools, against the real packages."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
import time
from importlib.metadata import version

import pytest

import tool_templates
from common import ROOT, metrics, write_rows
from triga_envs import machine

pytestmark = pytest.mark.long

EXAMPLES = ROOT / "examples/reasoning"
SERVER = """
import sys, uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app

class Say(Action):
    message: str

class Heard(Observation):
    prompt: str

class Echo(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state, turns = State(), 0

    def reset(self, seed=None, **options):
        self.turns = 0
        return Heard(prompt=str(seed % 10))

    def step(self, action, **options):
        self.turns += 1
        return Heard(prompt="more", reward=sum(map(ord, action.message)) % 5, done=self.turns == 2)

uvicorn.run(create_app(Echo, Say, Heard, max_concurrent_envs=16), host="127.0.0.1", port=int(sys.argv[1]))
"""
LOSES_ITS_SESSION = """
import asyncio, sys
from openenv_env import Session

async def main():
    await (session := Session(sys.argv[1])).reset({"seed": 0})
    await session.connection.close()
    await session.step("a")

asyncio.run(main())
"""
VERL_TOOLS = """
tools:
  - class_name: marker.Marker
    config: {type: native}
    tool_schema:
      type: function
      function:
        name: mark
        description: Marks an answer.
        parameters: {type: object, properties: {row: {type: string, description: It.}}, required: [row]}
"""
MARKER = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

class Marker(BaseTool):
    truths = {}

    async def create(self, instance_id=None, **kwargs):
        instance, response = await super().create()
        self.truths[instance] = kwargs["create_kwargs"]["ground_truth"]
        return instance, response

    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text=f"reward={float(parameters['row'] == self.truths[instance_id])}"), 0.0, {}
"""
CALLS_VERLS_TOOL = """
import sys
from scripted import in_turn, play
from triga.config import recipes

call = '<tool_call>{"name": "mark", "arguments": {"row": "42"}}</tool_call><end>'
print(play(recipes.load("math_grpo", sys.argv[1:]), in_turn(call, "<end>"))[1][1])
"""


def python_with(venv, *requirements):
    """The interpreter of a new venv that has these packages, and behind them all that this one has."""
    subprocess.run([machine.uv(), "venv", "--quiet", "--python", sys.executable, venv], check=True)
    kept = [f"{name}=={version(name)}" for name in ("hydra-core", "transformers")]
    install(venv / "bin/python", *kept, *requirements)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "triga.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    return venv / "bin/python"


def install(python, *arguments):
    subprocess.run([machine.uv(), "pip", "install", "--quiet", "--python", python, *arguments], check=True)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    python = python_with(tmp_path_factory.mktemp("agents"), "reasoning-gym", "openenv>=0.10")
    install(python, "--no-deps", "verl", "tensordict", "pyvers", "orjson", "cloudpickle", "codetiming")
    return python


def trained(python, folder, model, *settings):
    sizes = ["rollout.groups=2", "rollout.group_size=4", "run.steps=1", "run.eval_every=0", "optim.lr=1e-3"]
    command = [python, "-m", "triga", "train", "text_grpo", f"policy.path={model}", *sizes, f"run.dir={folder}"]
    subprocess.run([*command, *settings], check=True, timeout=300)
    (line,) = metrics(folder)
    assert line["episodes"] == 8
    assert line["logprob_gap"] < 1e-5
    return line


def test_verifiers(tiny_model, tmp_path):
    """A random model would seldom get a letter right, so here it is paid for each that sorts earlier."""
    python = python_with(tmp_path / "venv", "verifiers==0.4.*", "renderers<0.5")  # It would hold openenv back.
    (tmp_path / "own.py").write_text((EXAMPLES / "verifiers_agent.py").read_text().replace("str.__eq__", "str.__lt__"))
    line = trained(
        python,
        tmp_path / "run",
        tiny_model,
        "env=agent",
        f"env.id={tmp_path / 'own.py'}:run",
        "rollout.max_new_tokens=4",
    )
    assert line["grad_norm"] > 0


def test_reasoning_gym(python):
    script = "from reasoning_gym_env import Puzzle; p = Puzzle('leg_counting'); p.reset({'seed': 3}); "
    script += "print(p.step(f\"<answer>{p.entry['answer']}</answer>\")[1], p.step('<answer>x</answer>')[1])"
    assert subprocess.check_output([python, "-B", "-c", script], cwd=EXAMPLES, text=True).split() == ["1.0", "0.0"]


def test_a_generator_that_runs_the_models_answer_does_so_only_if_asked(python, tmp_path):
    answer = f"<answer>open('{tmp_path / 'ran'}', 'w').write('x')</answer>"
    script = "import sys; from reasoning_gym_env import Puzzle; p = Puzzle('countdown', *sys.argv[2:]); "
    command = [python, "-B", "-c", script + "p.reset({'seed': 3}); p.step(sys.argv[1])", answer]
    refused = subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True)
    assert "env.kwargs.run_answers=true" in refused.stderr
    assert not (tmp_path / "ran").exists()
    subprocess.run([*command, "true"], cwd=EXAMPLES, check=True)
    assert (tmp_path / "ran").exists()


def test_openenv(python, tiny_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([python, "-c", SERVER, str(port)]) as server:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)):
                assert server.poll() is None
                time.sleep(0.2)
            own = [f"env.id={EXAMPLES / 'openenv_env.py'}:Session", f"env.kwargs.url=http://127.0.0.1:{port}"]
            line = trained(python, tmp_path, tiny_model, *own, "rollout.max_new_tokens=4")
            command = [python, "-B", "-c", LOSES_ITS_SESSION, f"http://127.0.0.1:{port}"]
            lost = subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True, timeout=120)
        finally:
            server.terminate()
    assert "has lost this episode's session" in lost.stderr
    assert line["turns"] == 2
    assert line["grad_norm"] > 0


def test_masks_and_weights_for_whole_episodes_give_verls_gradient(python):
    errors = json.loads(subprocess.check_output([python, ROOT / "tests/support/verl_corrections.py"]).splitlines()[-1])
    assert len(errors) == 10
    assert max(errors.values()) < 1e-5, errors


def test_a_tool_of_verls_gets_its_rows_arguments(python, tmp_path):
    (tmp_path / "tools.yaml").write_text(VERL_TOOLS)
    (tmp_path / "marker.py").write_text(MARKER)
    info = {"tools_kwargs": {"mark": {"create_kwargs": {"ground_truth": "42"}}}}
    row = {"prompt": [{"role": "user", "content": "q"}], "reward_model": {"ground_truth": "42"}, "extra_info": info}
    settings = [f"policy.path={tool_templates.write(tmp_path / 'model')}", f"tools=['{tmp_path / 'tools.yaml'}']"]
    settings += [
        f"data.train={write_rows(tmp_path / 'rows.jsonl', [row])}",
        "rollout.turns=2",
        "rollout.max_new_tokens=99",
    ]
    paths = {"PYTHONPATH": f"{ROOT / 'tests/support'}{os.pathsep}{tmp_path}"}
    assert "reward=1.0" in subprocess.check_output(
        [python, "-c", CALLS_VERLS_TOOL, *settings], env=os.environ | paths, text=True
    )
