"""What a run's metrics say is wrong with it, each time with the setting that helps.

A rule judges the last quarter of the steps. Signs that a healthy run shows too count only while the run mostly fails.
"""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from statistics import fmean

from triga.config import recipes
from triga.results import scores
from triga.results.report.runs import RunSummary

_FEWEST_STEPS = 3
_CRITIC_STEPS = 20
"""The steps that a new critic may take to explain anything."""
_FLAT_STEPS = 10
"""The steps after which a run whose success has not risen counts as flat."""
_EPISODES_TO_RISE = 1000
"""For each task, roughly the episodes that a reward for success alone needs before a rise shows."""


def _late(values: list[float]) -> float:
    """Return the mean of the last quarter."""
    return fmean(values[-max(1, len(values) // 4) :]) if values else 0.0


def _early(values: list[float]) -> float:
    return _late(values[::-1])


def _fails(run: RunSummary) -> bool:
    return _late(run.values("success")) < 0.5


def _ignores_rewards(run: RunSummary) -> bool:
    """Return whether the policy learns from demonstrations, labels or a teacher, and not from its rewards."""
    advantage = run.settings.get("algorithm.advantage")
    return advantage in ("imitate", "teacher") or run.settings.get("algorithm.name") == "dagger"


def _own_advice(run: RunSummary, group: str, kind: str, otherwise: str) -> str:
    """Return what the run's own environment or policy says helps."""
    section = recipes.registered(group).get(run.settings.get(f"{group}.name", ""))
    return section.advice.get(kind, otherwise) if section else otherwise


def _no_answer(run: RunSummary) -> str | None:
    unanswered = _late(run.values("no_answer"))
    by_default = "model" if run.settings.get("reward.model") else "grader"
    uses_grader = "grader" in str(run.settings.get("reward.function") or by_default)
    if unanswered < 0.5 or not uses_grader or _ignores_rewards(run):
        return None
    remedy = _own_advice(run, "env", "no answer", "Check reward.answer")
    more = " Many are cut off before they get there, so also raise rollout.max_new_tokens."
    return (
        f"{unanswered:.0%} of recent completions have no answer that the grader can find. "
        f"{remedy}.{more if _late(run.values('cut_off')) > 0.2 else ''}"
    )


def _no_reward(run: RunSummary) -> str | None:
    rewards = run.values("reward")
    if len(rewards) < _FEWEST_STEPS or any(rewards[-max(_FEWEST_STEPS, len(rewards) // 2) :]) or _ignores_rewards(run):
        return None
    if _late(run.values("success")) > 0.9:  # A reward that is a cost is rightly 0.
        return None
    return (
        f"No {'recent ' if any(rewards) else ''}episode has earned any reward, so there is nothing to learn from. "
        f"{_own_advice(run, 'env', 'no reward', 'Check the reward that env.id gives')}, or start from a policy that "
        "sometimes succeeds, with warmup.episodes or run.init_from."
    )


def _has_densities(run: RunSummary) -> bool:
    """Return whether the actions are real numbers, whose entropy has no zero to be compared with."""
    return bool(run.values("action/saturated")) or min(run.values("entropy"), default=0) < 0


def _has_narrow_clip(run: RunSummary) -> bool:
    """Return whether the clip is like GSPO's, which is meant to clip much."""
    return run.settings.get("algorithm.clip_high", 0.2) < 0.05


def _large_updates(run: RunSummary) -> str | None:
    divergences, clipped, entropies = (run.values(key) for key in ("approx_kl", "clip_fraction", "entropy"))
    if len(divergences) < _FEWEST_STEPS:
        return None
    signs = []
    # A policy that early updates have wrecked may hardly move afterwards.
    if (divergence := max(_late(divergences), fmean(divergences) if _fails(run) else 0)) > 0.2:
        signs.append(f"approx_kl is {divergence:.2g}")
    if _late(clipped) > 0.5 and not _has_narrow_clip(run):
        signs.append(f"{_late(clipped):.0%} of the tokens are clipped")
    # A step with one update has no approx_kl to show, but its effect shows in the next step's samples.
    before, after = max(pairwise(entropies), key=lambda pair: abs(pair[1] - pair[0]), default=(0, 0))
    if abs(after - before) > max(1, before / 2) and not _has_densities(run):
        signs.append(f"one step took the entropy from {before:.2g} to {after:.2g}")
    if not signs:
        return None
    return (
        f"The updates move the policy too far: {' and '.join(signs)}. Lower optim.lr, which is "
        f"{run.settings.get('optim.lr')}, or end each step's updates early with algorithm.target_kl=0.03."
    )


def _collapsing_entropy(run: RunSummary) -> str | None:
    entropies = run.values("entropy")
    if len(entropies) < _FEWEST_STEPS or not _fails(run) or _ignores_rewards(run):
        return None
    first, late = entropies[0], _late(entropies)
    if not (first - late > 1.5 if _has_densities(run) else late < 0.1 * first):
        return None
    return (
        f"The entropy has collapsed from {first:.2g} to {late:.2g}, so the policy has stopped exploring before it "
        "succeeds. Lower optim.lr, or raise algorithm.entropy_coef, to 0.01 for a start."
    )


def _saturated_actions(run: RunSummary) -> str | None:
    shares = run.values("action/saturated")
    if len(shares) < _FEWEST_STEPS or _late(shares) < 0.6 or not _fails(run):
        return None
    return (
        f"{_late(shares):.0%} of recent actions are saturated: they lie at or beyond the environment's limits, which "
        f"cannot tell them apart. {_own_advice(run, 'policy', 'saturation', 'Lower rollout.temperature')}."
    )


def _useless_critic(run: RunSummary) -> str | None:
    explained = run.values("explained_variance")
    if len(explained) < _CRITIC_STEPS or _late(explained) > 0.05 or not _fails(run):
        return None
    unclip = " Returns far above 1 need algorithm.value_clip=null." if run.settings.get("algorithm.value_clip") else ""
    return (
        f"The critic explains nothing: explained_variance is {_late(explained):.2f}. Raise optim.value_lr, or give it "
        f"a start with optim.critic_only_steps.{unclip}"
    )


def _misscaled_actions(run: RunSummary) -> str | None:
    """Catch actions that are too weak to matter, or too strong to aim with. Neither need saturate."""
    rewards, explained = run.values("reward"), _late(run.values("explained_variance"))
    if len(rewards) < _CRITIC_STEPS or explained < 0.9 or not run.values("action/saturated"):
        return None
    if _late(run.values("success")) > 0.1:
        return None
    # Where nothing has ever succeeded, a reward that rose and then levelled off may be all that there is to earn.
    stalled = rewards[len(rewards) // 2 :] if any(run.values("success")) else rewards
    noise = fmean(abs(after - before) for before, after in pairwise(stalled))
    half = len(stalled) // 2
    if abs(fmean(stalled[half:]) - fmean(stalled[:half])) > 1.5 * noise:
        return None
    return (
        f"The reward has not moved in {len(stalled)} steps, though the critic predicts it well. Check the actions' "
        "scale: the action space of env.id may be too narrow for them to matter, or too wide to aim with."
    )


def _stays_flat(run: RunSummary) -> bool:
    """Return whether a policy sometimes succeeds, has room to improve, and does not."""
    successes = run.values("success")
    if len(successes) < _FLAT_STEPS or run.is_text or _ignores_rewards(run):
        return False
    return 0 < _late(successes) < 0.8 and _late(successes) - _early(successes) < 0.05


def _costly_noise(run: RunSummary) -> str | None:
    held_out, training = run.values("eval/success"), _late(run.values("success"))
    if not _stays_flat(run) or not held_out or training > 0.6 * held_out[-1] or held_out[-1] - training < 0.2:
        return None
    shorter = " Or env.train_max_steps ends them too early." if run.settings.get("env.train_max_steps") else ""
    return (
        f"Success is flat, and exploring costs much of it: {training:.0%} of training episodes succeed, against "
        f"{held_out[-1]:.0%} in the evaluation. Lower rollout.temperature, which scales the noise.{shorter}"
    )


def _heavy_clipping(run: RunSummary) -> str | None:
    clipped = _late(run.values("clip_fraction"))
    if not _stays_flat(run) or clipped < 0.25 or _has_narrow_clip(run):
        return None
    return (
        f"Success is flat, and {clipped:.0%} of the tokens are clipped, so much of each update is noise. Lower "
        f"optim.lr, which is {run.settings.get('optim.lr')}, or raise optim.minibatch_decisions."
    )


def _few_episodes(run: RunSummary) -> str | None:
    episodes = int(sum(run.values("episodes")))
    tasks = len({name for line in run.lines for name in scores.named(line, "task")}) or 1
    if not _stays_flat(run) or not 0 < episodes < _EPISODES_TO_RISE * tasks:
        return None
    return (
        f"Success is flat, but the run has had only {episodes:,} episodes. A rise often takes {_EPISODES_TO_RISE:,} "
        "for each task to show. Let it go on, with a higher run.steps if need be."
    )


def _flat_groups(run: RunSummary) -> str | None:
    if (flat := _late(run.values("flat_groups"))) <= 0.5:
        return None
    if not _fails(run):  # A task that has been learned is flat too, and that is no fault if held-out tasks agree.
        recent = run.lines[-max(1, len(run.lines) // 4) :]
        held_out = [line["eval/success"] for line in recent if "eval/success" in line]
        if run.values("eval/success") and (not held_out or held_out[-1] > _late(run.values("success")) - 0.2):
            return None
    cause = "Raise rollout.temperature, or" if _fails(run) else "The tasks have become easy: add harder ones, or"
    return (
        f"{flat:.0%} of recent groups are flat: their episodes all earn the same, and teach nothing. {cause} raise "
        "rollout.group_size, or replace flat groups with algorithm.resample_rounds."
    )


def _cut_off(run: RunSummary) -> str | None:
    if (cut := _late(run.values("cut_off"))) <= 0.2 or run.settings.get("reward.answer") == "whole":
        return None
    if _late(run.values("success")) >= 0.8 or run.values("teacher_kl"):  # No further token is needed.
        return None
    limit = run.settings.get("rollout.max_new_tokens")
    return f"{cut:.0%} of recent answers are cut off. Raise rollout.max_new_tokens, which is {limit}."


def _failing_tools(run: RunSummary) -> str | None:
    """The sum over all tools is named only if no one tool is to blame, since it also counts unreadable calls."""
    prefixes = sorted(
        {key.removesuffix("/calls") for line in run.lines for key in line if re.fullmatch("tool/(.+/)?calls", key)}
    )
    counts = {name: (_late(run.values(f"{name}/errors")), _late(run.values(f"{name}/calls"))) for name in prefixes}
    failing = {name: errors / calls for name, (errors, calls) in counts.items() if errors > calls / 2}
    if not failing:
        return None
    name = max(failing, key=lambda prefix: (prefix != "tool", failing[prefix]))
    calls = "tool calls" if name == "tool" else f"calls of the tool {name.removeprefix('tool/')}"
    return (
        f"{failing[name]:.0%} of recent {calls} fail, which teaches the model to avoid them. Read their errors in a "
        "transcript under episodes/. A slow tool needs a higher rollout.tool_timeout_s."
    )


def _growing_gap(run: RunSummary) -> str | None:
    gaps = run.values("logprob_gap")
    if _late(gaps) <= max(2 * _early(gaps), 1e-3):
        return None
    fix = "Lower run.max_lag" if run.settings.get("run.max_lag") else "Try trainer.precision=float32"
    return (
        f"The gap between the sampler's and the trainer's log-probs has grown from {_early(gaps):.2g} to "
        f"{_late(gaps):.2g}. {fix}, or correct for it with algorithm.importance_cap=2."
    )


def _idle_roles(run: RunSummary) -> str | None:
    settings, said = run.settings, []
    apart = settings.get("placement.name") == "disaggregated" or settings.get("placement.trainer")
    for role in ("trainer", "engine") if apart else ():  # roles that share a device are meant to wait for each other
        shares = run.values(f"perf/{role}_busy")
        # Under lag, a run's last steps only train on what was collected ahead.
        shares = shares[: -settings["run.max_lag"]] if settings.get("run.max_lag") else shares
        if shares and (busy := _late(shares)) < 0.3:
            overlap = "" if settings.get("run.max_lag") else ", or overlap the phases with run.max_lag=1"
            said.append(f"The {role} is idle {1 - busy:.0%} of the time. Shrink placement.{role}{overlap}.")
    return " ".join(said) or None


_RULES: dict[str, Callable[[RunSummary], str | None]] = {
    "tools": _failing_tools,
    "no answer": _no_answer,
    "no reward": _no_reward,
    "large updates": _large_updates,
    "entropy": _collapsing_entropy,
    "saturation": _saturated_actions,
    "scale": _misscaled_actions,
    "critic": _useless_critic,
    "noise": _costly_noise,
    "clipping": _heavy_clipping,
    "flat groups": _flat_groups,
    "few episodes": _few_episodes,
    "cut off": _cut_off,
    "gap": _growing_gap,
    "idle": _idle_roles,
}
_OF_A_FLAT_RUN = ("noise", "clipping", "few episodes")
_EXPLAINS: dict[str, tuple[str, ...]] = {
    "no answer": ("no reward", "flat groups", "critic", "cut off"),
    "no reward": ("flat groups", "critic", "scale", *_OF_A_FLAT_RUN),
    "large updates": ("saturation", "scale", "critic", "flat groups", *_OF_A_FLAT_RUN),
    "saturation": ("scale", *_OF_A_FLAT_RUN),
    "scale": _OF_A_FLAT_RUN,
    **dict.fromkeys(("entropy", "critic", "noise"), ("few episodes",)),
    "few episodes": ("clipping",),
}
"""For a cause, the symptoms that follow from it. Advice on those would only mislead."""


def by_kind(run: RunSummary) -> dict[str, str]:
    """Return the advice on a run, the likeliest cause first. A smoke run is too small to judge."""
    found = {kind: text for kind, rule in _RULES.items() if not run.settings.get("smoke") and (text := rule(run))}
    symptoms = {symptom for kind in found for symptom in _EXPLAINS.get(kind, ())}
    return {kind: text for kind, text in found.items() if kind not in symptoms}


def warnings(run: RunSummary) -> Iterator[str]:
    yield from by_kind(run).values()
