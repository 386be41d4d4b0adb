"""A question for the user, where the sampled records do not determine a setting."""

from collections.abc import Callable

import msgspec


class Question(msgspec.Struct, frozen=True):
    text: str
    flag_template: str  # The command-line flag that answers it, with {} for the answer.
    options: list[str]  # Most likely first. If it is empty, the answer is free text.


type PromptFunction = Callable[[Question], str]
