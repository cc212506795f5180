"""What is kept of a language model's episode while it runs, and once it has been judged."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from triga_reasoning.data.problem import Message, Problem
from triga_reasoning.env.tool_use import ToolUse

if TYPE_CHECKING:
    from triga_reasoning.env.prompts import TokenizedPrompt

State = TypeVar("State")


@dataclass
class Conversation(Generic[State]):
    """One episode of a language model, as far as it has come."""

    name: str
    problem: Problem
    state: State
    """Whatever else answers and judges it, such as a user's environment."""
    prompt: "TokenizedPrompt"
    """The conversation so far, up to the model's newest turn."""
    number: int = 0
    record: str | None = None
    """The path of its transcript without the suffix, if one is to be kept."""
    evaluation: bool = False
    is_demonstration: bool = False
    turns: int = 0
    written: list[int] = field(default_factory=list)
    """The tokens that the model wrote."""
    text: str = ""
    """All the text that came after the first prompt."""
    raw_text: str = ""
    """The same, with its special tokens."""
    messages: list[Message] = field(default_factory=list)
    """The same, with its roles."""
    replies: list[str] = field(default_factory=list)
    reward: float = 0.0
    """The sum of its turns' rewards."""
    is_paid: bool = True
    """Whether its environment gives a reward at all."""
    is_over: bool = False
    cut_off: bool = False
    """Whether its last reply, or the whole of it, ran out of tokens."""

    def __post_init__(self) -> None:
        self.first_prompt, self.tool_use = self.prompt.bare, ToolUse(self.problem.extra_info)


class Judgement(NamedTuple):
    """How a conversation that has ended went."""

    reward: float
    """It is added to the reward of the last turn."""
    success: bool
    measures: dict[str, float]
    """Figures to log, with one for each name in `Conversations.FLAGS`."""
    transcript: dict[str, Any]
    """Further entries for its transcript."""
    failed: bool = False
    """Whether it could not be scored."""
