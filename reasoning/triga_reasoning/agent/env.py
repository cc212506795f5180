"""The environment whose episodes are run by a harness."""

import asyncio
import copy
import json
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from triga import RunError, UserError
from triga_reasoning.agent.barrier import LooseBarrier
from triga_reasoning.agent.endpoints import Call, Calls, Endpoint, Endpoints
from triga_reasoning.agent.harness import Harness, Outcome
from triga_reasoning.chat import answer
from triga_reasoning.chat.request import ChatRequest, template_messages
from triga_reasoning.config.text import AgentConfig, TextConfig
from triga_reasoning.data.problem import Message
from triga_reasoning.env.conversations import Conversations
from triga_reasoning.env.episodes import Conversation, Judgement
from triga_reasoning.env.prompts import TokenizedPrompt
from triga_reasoning.env.rewards import Rewards
from triga_reasoning.env.tasks import Tasks
from triga_reasoning.env.user_code import FailureLog
from triga_reasoning.model.tool_calls import ToolCall

log = logging.getLogger("triga.text")


class _Answered(NamedTuple):
    """A call that the harness has had its whole reply to."""

    request: ChatRequest
    reply: Message
    ids: np.ndarray


@dataclass
class _Episode:
    endpoint: Endpoint
    calls: Calls
    running: asyncio.Task[Outcome]
    waiting: Call | None = None
    """The call that the next completion answers."""
    last: _Answered | None = None
    contexts: int = 0
    """The number of its calls that did not extend the one before."""
    refusal: str | None = None
    """Why its latest call was refused, if that was for lack of turns or of tokens."""
    outcome: Outcome | None = None


class AgentEnv(Conversations[_Episode]):
    """An `Env` whose `reset` starts a harness and waits for its call, and whose `step` answers it and waits again.

    Each call is a decision. If it only adds messages to the last call and its reply, its prompt is that one's tokens,
    the sampled tokens, and the new messages. Any other call is rendered afresh.

    Its slots step apart, since harnesses may wait for one another, as for a pool of sandboxes or of connections.
    """

    def __init__(self, settings: AgentConfig, config: TextConfig, slots: int, *, evaluation_only: bool) -> None:
        self._settings, self._tasks = settings, Tasks(settings, config, evaluation_only=evaluation_only)
        super().__init__(config, Rewards(config))
        self.spec = replace(self._tasks.spec, **self._limits(slots), steps_apart=True)
        self._endpoints, self._barrier = Endpoints(), LooseBarrier()
        self._harness = Harness(settings, needs_reward=not config.reward_parts)
        self._running: set[asyncio.Task[Outcome]] = set()
        self._failures, self._warn_once = FailureLog(), cache(log.warning)
        self._least_reward = 0.0
        """The lowest that the harness has returned, or 0. Running out of turns or tokens must never pay better."""

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await self._endpoints.stop()
        self._harness.close()
        await super().close()

    async def _begin(self, task: int, seed: int, evaluation: bool) -> Conversation[_Episode]:
        name, row = self._tasks.draw(task, seed)
        endpoint, calls = self._endpoints.open()
        running = asyncio.create_task(self._run_harness(name, copy.deepcopy(row), endpoint))
        self._running.add(running)
        running.add_done_callback(self._running.discard)
        running.add_done_callback(lambda _: calls.put_nowait(None))
        # An episode has at least one decision. If no call comes, that is made on this prompt, and never trained on.
        blank = np.array(self._prompts.vocabulary.stop_ids[:1])
        episode = _Episode(endpoint, calls, running)
        problem = self._config.data.raw_problem(name, row)
        conversation = Conversation(name, problem, episode, TokenizedPrompt(blank, blank))
        async with self._barrier.with_the_others():
            await self._await_call(conversation)
        if episode.waiting:
            conversation.problem = replace(problem, prompt=episode.waiting.request.messages)
            conversation.first_prompt = conversation.prompt.bare
        return conversation

    async def _run_harness(self, name: str, task: dict[str, Any], endpoint: Endpoint) -> Outcome:
        with self._failures.attempt():
            return await self._harness.run(name, task, endpoint)

    async def _turn(self, conversation: Conversation[_Episode], ids: np.ndarray) -> float:
        episode = conversation.state
        if episode.waiting:
            self._answer(conversation, episode.waiting, ids)
            async with self._barrier.with_the_others():
                await self._await_call(conversation)
        if not episode.outcome:
            return 0.0
        conversation.is_over, conversation.reward = True, episode.outcome.reward or 0.0
        conversation.is_paid = episode.outcome.reward is not None
        conversation.cut_off |= bool(episode.refusal)
        return conversation.reward

    def _answer(self, conversation: Conversation[_Episode], call: Call, ids: np.ndarray) -> None:
        """The engine knows only the run's own limits, so those of the request cut what the harness gets to see."""
        request, vocabulary = call.request, self._prompts.vocabulary
        text_before, raw_text_before = conversation.text, conversation.raw_text
        reply, seen = self._read_reply(conversation, ids), ids[: request.max_tokens]
        is_short = len(seen) < len(ids)
        text = vocabulary.opened_thoughts(conversation.prompt.ids) + self._tokenizer.decode(seen) if is_short else reply
        shown = request.before_stop(text)
        is_stopped = shown != text
        conversation.cut_off = (reply.cut_off or is_short) and not is_stopped
        written = self._prompts.format_for(request.tools).parse(shown, request.tools)
        parsed = request.allowed(written)
        is_whole = parsed == written and not (is_short or is_stopped) and int(ids[-1]) not in vocabulary.placeholders
        if parsed.calls and not request.tools:
            parsed = parsed._replace(calls=[ToolCall("", None)])  # A harness that offers no tools reads them as text.
        choice = answer.parsed_choice(0, parsed, shown, "length" if conversation.cut_off else "stop", vocabulary)
        (conversation.messages[-1],) = template_messages([choice["message"]])
        if is_short or is_stopped:
            conversation.replies[-1], conversation.raw_text = shown, raw_text_before + shown
            conversation.text = text_before + vocabulary.without_special_tokens(shown)
        conversation.state.last = _Answered(request, conversation.messages[-1], ids) if is_whole else None
        call.answer((choice, answer.usage(len(conversation.prompt.ids), len(seen))))

    async def _await_call(self, conversation: Conversation[_Episode]) -> None:
        """Wait until the episode has a call that can be answered, or an outcome."""
        episode, settings = conversation.state, self._settings
        episode.waiting = None
        with suppress(TimeoutError):
            async with asyncio.timeout(settings.timeout_s):
                while call := await episode.calls.get():
                    if self._accept(conversation, call):
                        return
        self._endpoints.close(episode.endpoint)
        if episode.running.cancel() or episode.running.cancelled():
            silence = f"neither called nor returned for env.timeout_s={settings.timeout_s:g}"
            hint = "Check that nothing blocks in it if it is `async`, and that it does not queue for so long"
            outcome = Outcome(error=RunError(f"{settings.id} {silence}, on {conversation.name}. {hint}."))
        else:
            outcome = episode.running.result()
            if episode.refusal and episode.refusal in outcome.raised and conversation.turns:  # The policy's doing.
                self._warn_once(f"{settings.id} raised when a call was refused. That earns 0, or its lowest reward.")
                outcome = Outcome(self._least_reward)
            elif outcome.reward and math.isfinite(outcome.reward):
                self._least_reward = min(self._least_reward, outcome.reward)
        if not (conversation.turns or outcome.error):
            outcome = Outcome(error=RunError(f"{settings.id} made no call that was answered, on {conversation.name}."))
        episode.outcome = outcome
        self._failures.note(outcome.error)

    def _accept(self, conversation: Conversation[_Episode], call: Call) -> bool:
        """Make a call the episode's next prompt, or else refuse it."""
        episode, request, most = conversation.state, call.request, self._prompts.max_later_tokens
        self._prompts.format_for(request.tools)  # A model that cannot call tools ends the run, and not the episode.
        self._warn_of_sampling(request)
        added, episode.refusal = _added_messages(episode.last, request), None
        try:
            if episode.last and added:
                last_token = int(episode.last.ids[-1])
                between = self._prompts.after_reply(episode.last.reply, added, last_token, **request.template_options)
                prompt = conversation.prompt.followed_by(episode.last.ids, between)
            else:
                prompt = self._prompts.of_messages(request.messages, **request.template_options)
        except UserError as error:
            call.refuse(str(error))
            return False
        if conversation.turns >= self._turns or len(prompt.ids) > most:
            too_long = f"the maximum context length is {most} tokens, and the messages have {len(prompt.ids)}."
            episode.refusal = too_long if len(prompt.ids) > most else f"it has had its rollout.turns={self._turns}."
            call.refuse(episode.refusal)
            return False
        if added:
            conversation.messages += added
            self._add_text(conversation, between)
        elif conversation.turns:
            conversation.messages += (news := _since_last_reply(request.messages))
            text = "".join(f"\n{message['content']}" for message in news) + "\n"
            conversation.text, conversation.raw_text = conversation.text + text, conversation.raw_text + text
        conversation.prompt, episode.waiting = prompt, call
        episode.contexts += not added
        return True

    def _warn_of_sampling(self, request: ChatRequest) -> None:
        plain = ChatRequest(request.messages, [], False, temperature=self._config.rollout.temperature)
        keys = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "seed")
        other = [key for key in keys if key in request.given and getattr(request, key) != getattr(plain, key)]
        if other:
            self._warn_once(
                f"{self._settings.id} sets {other[0]}, but rollout.temperature and eval.* decide the sampling."
            )

    async def _judge(self, ended: Sequence[Conversation[_Episode]]) -> list[Judgement]:
        self._failures.check()
        outcomes = [each.state.outcome or Outcome() for each in ended]
        sound = [(each, outcome) for each, outcome in zip(ended, outcomes, strict=True) if not outcome.error]
        reports = [(outcome.success, outcome.info) for _, outcome in sound]
        judged = iter(await self._judge_by_reports([each for each, _ in sound], reports))
        judgements = [
            Judgement(0.0, False, {}, {"error": str(outcome.error)}, failed=True) if outcome.error else next(judged)
            for outcome in outcomes
        ]
        for conversation, judgement in zip(ended, judgements, strict=True):
            judgement.measures["contexts"] = float(conversation.state.contexts)
        return judgements


def _added_messages(last: _Answered | None, request: ChatRequest) -> Sequence[Message]:
    """Return what a request adds to the last one and its reply. Return nothing unless that is all that it does."""
    if not last or request.template_options != last.request.template_options:
        return ()
    known = [*last.request.messages, last.reply]
    added = request.messages[len(known) :]
    is_extension = [*map(_as_read, request.messages[: len(known)])] == [*map(_as_read, known)]
    return added if is_extension and all(each["role"] in ("user", "tool") for each in added) else ()


def _since_last_reply(messages: Sequence[Message]) -> list[Message]:
    """Return what is new in a context that was rewritten, as far as a reward function is concerned."""
    start = max((at + 1 for at, message in enumerate(messages) if message["role"] == "assistant"), default=0)
    return [message for message in messages[start:] if message["role"] != "system"]


def _as_read(message: Message) -> tuple[str, str, str]:
    """Return what the model would read of a message. A harness may drop its thoughts, and renumber its calls."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return message["role"], message["content"].strip(), json.dumps(functions, sort_keys=True)
