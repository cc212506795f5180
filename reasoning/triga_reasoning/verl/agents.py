"""verl's reward models and its several turns with tools, as Triga's."""

from triga.converting import Ours
from triga_envs import UserError
from triga_reasoning.verl.settings import ROLLOUT, Settings

_TURNS = ROLLOUT + "multi_turn."
_LOOP = ROLLOUT + "agent.default_agent_loop"
_USUAL_TURNS = 8


def reward_model(verl: Settings, ours: Ours) -> Ours:
    if not verl.take("reward_model.enable", False):
        return {}
    if ours.get("reward.function"):
        raise UserError(
            "reward_model.enable=True beside a custom_reward_function has that function call verl's own server. To "
            "convert the rest, add reward_model.enable=False, and then set reward.model and reward.judge."
        )
    return {"reward.model": verl.take("reward_model.model.path", "~/models/FsfairX-LLaMA3-RM-v0.1")}


def turns(verl: Settings) -> Ours:
    is_enabled, tools = verl.take(_TURNS + "enable", False), verl.take(_TURNS + "tool_config_path")
    loop = verl.take(_LOOP, "single_turn_agent", ("single_turn_agent", "tool_agent"))
    if not tools:
        if is_enabled or loop == "tool_agent":
            key = _TURNS + "enable" if is_enabled else _LOOP
            raise UserError(
                f"{key} asks for several turns, but the job names no tools. Give the recipe `tools`, or use env=text. "
                f"To convert the rest, add {key}=null to the command."
            )
        return {}
    if not (is_enabled or loop == "tool_agent"):
        raise UserError(
            f"{_TURNS}tool_config_path has tools, which verl runs only for rows whose agent_name is tool_agent. Add "
            f"{_LOOP}=tool_agent to the command if all do, or else {_TURNS}tool_config_path=null."
        )
    own, answered = verl.take(_TURNS + "max_assistant_turns", 0), verl.take(_TURNS + "max_user_turns", 0)
    most = min(filter(None, [own, answered and answered + 1]), default=_USUAL_TURNS)
    reason = (
        f"here each of up to {most} turns has data.max_response_length to itself, every row gets the tools, a turn "
        "may make 8 calls, a long reply of a tool loses its end, a tool replies only with text and gets no agent_data, "
        "and extra_info has no tool_rewards"
    )
    verl.note(_TURNS + "tool_config_path", tools, reason)
    limits = {"rollout.turns": most, "rollout.tool_reply_chars": verl.take(_TURNS + "max_tool_response_length", 256)}
    return {"tools": [tools], **limits}
