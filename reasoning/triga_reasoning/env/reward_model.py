"""`reward.model`, from the environment's side: what the model is shown, and what its answer means."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from jinja2 import TemplateError

from triga import RunError, UserError
from triga.ragged import Ragged
from triga.rollout.link import RunLink
from triga_reasoning.config.text import RewardModelConfig, TextConfig
from triga_reasoning.data.problem import as_text
from triga_reasoning.env.reward_functions import Completion, Score
from triga_reasoning.model.tokens import Vocabulary

_NUMBER = r"-?(?:\d+(?:\.\d+)?|\.\d+)"
_RANGE = re.compile(rf"({_NUMBER})\s*(?:-|\N{{EN DASH}}|to)\s*({_NUMBER})", re.IGNORECASE)
_LABEL = r"(?:score|rating)\"?\s*[:=>]|\[\["
_LABELLED = re.compile(rf"(?:{_LABEL})\s*(?:\$?\\boxed\{{|\")?([-+.,\d]*\d|<range>)", re.IGNORECASE)
_ALONE = re.compile(rf"(?:<\w+>)?\s*({_NUMBER})\s*(?:(?:/|out of)\s*{_NUMBER})?\.?\s*(?:</\w+>)?", re.IGNORECASE)


def read_score(reply: str) -> float | None:
    """Return the last number that a judge labels as its score, or a number that is its whole reply.

    Any other number may be one that it quotes from the policy. A hedge, as in "Score: 7-8", is no score.
    """
    text = reply.replace("*", "").replace("\N{MINUS SIGN}", "-").strip()
    if alone := _ALONE.fullmatch(text):
        return float(alone[1])
    text = _RANGE.sub(lambda found: "<range>" if float(found[1]) < float(found[2]) else found[0], text)
    try:
        return float(_LABELLED.findall(text)[-1])
    except (IndexError, ValueError):
        return None


class RewardModel:
    """The client of a sequence classifier, or of a judging model, which runs where a teacher would."""

    def __init__(self, config: TextConfig, link: RunLink) -> None:
        settings = config.reward_model
        assert isinstance(settings, RewardModelConfig)
        self._link, self._path, self._judge, self._data = link, settings.path, config.reward.judge, config.data
        try:
            self._vocabulary = Vocabulary.load(settings)
        except UserError as error:
            raise UserError(str(error).replace("policy.path", "reward.model")) from None
        self._tokenizer = self._vocabulary.tokenizer
        is_classifier = "SequenceClassification" in str(self._vocabulary.model.architectures)
        if is_classifier == bool(self._judge):
            remedy = "Unset reward.judge" if self._judge else "To have it write a score, set reward.judge"
            raise UserError(
                f"reward.model={self._path} is {'a' if is_classifier else 'no'} sequence classifier. {remedy}."
            )
        context = min(self._vocabulary.context or np.inf, self._tokenizer.model_max_length)
        self._most_tokens = context - settings.judge_tokens

    async def scores(self, completions: Sequence[Completion]) -> list[Score]:
        """The model gives the same answer every time, so nothing is tried again."""
        prompts = list(map(self._prompt, completions))
        refusals = list(map(self._refusal, completions, prompts))
        asked = [ids for ids, refusal in zip(prompts, refusals, strict=True) if not refusal]
        answers = iter(await self._ask(asked) if asked else ())
        return [
            self._failed(each, refusal) if refusal else self._score(each, next(answers))
            for each, refusal in zip(completions, refusals, strict=True)
        ]

    def _refusal(self, completion: Completion, prompt: list[int]) -> str | None:
        """Say why the model is not to be asked, if so."""
        if "{reference}" in (self._judge or "") and completion.problem.ground_truth in (None, ""):
            return "reward.judge has {reference}, and that row has no answer. Name its column with data.answer_key"
        if len(prompt) > self._most_tokens:
            return f"that takes {len(prompt)} tokens, and it has room for {self._most_tokens}"
        return None

    async def _ask(self, prompts: list[list[int]]) -> list[Sequence[float]]:
        assert self._link.teacher
        column = Ragged.of(
            torch.tensor([token for ids in prompts for token in ids]), torch.tensor([*map(len, prompts)])
        )
        answers = await self._link.teacher.label({"prompt": column}, torch.arange(len(prompts)))
        return [*answers.tuples()] if isinstance(answers, Ragged) else answers.tolist()

    def _prompt(self, completion: Completion) -> list[int]:
        """Nothing that the policy or a tool wrote can end a turn of the reward model's."""
        clean = self._vocabulary.without_special_tokens
        asked = completion.problem.messages(self._data.instruction)
        messages = [{**each, "content": clean(as_text(each["content"]))} for each in (*asked, *completion.messages)]
        if self._judge:
            parts = {
                "question": "\n\n".join(completion.problem.asked),
                "answer": completion.answer,
                "reference": str(completion.problem.ground_truth),
            }
            text = re.sub(r"\{(question|answer|reference)\}", lambda found: clean(parts[found[1]]), self._judge)
            messages = [{"role": "user", "content": text}]
        if not self._tokenizer.chat_template:
            return self._tokenizer.encode("\n\n".join(each["content"] for each in messages), verbose=False)
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=bool(self._judge), enable_thinking=False
            )
        except TemplateError as error:
            raise UserError(f"the chat template of reward.model refuses {completion.problem.name}: {error}") from None
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _score(self, completion: Completion, answer: Sequence[float]) -> Score:
        if not self._judge:
            return Score(answer[0], {})
        if answer[-1] not in self._vocabulary.stop_ids:
            return self._failed(completion, "its reply ran into reward.judge_tokens")
        reply = self._tokenizer.decode(answer[:-1]).rpartition("</think>")[2]
        if (score := read_score(reply)) is None:
            return self._failed(completion, f"its reply has no one score: {reply[-200:]!r}. Ask for `Score: N`")
        return Score(score, {"judge": reply})

    def _failed(self, completion: Completion, reason: str) -> Score:
        return Score.failed(RunError(f"reward.model={self._path} could not score {completion.problem.name}: {reason}."))
