"""Get the answer to a question of `trimtab init`."""

import sys

from trimtab.errors import InputError
lazy from trimtab.discovery.questions import Question
lazy from trimtab.outputs.text import escape_control_characters


def prompt_user(question: Question, use_default: bool) -> str:
    """Return the first option if `use_default`, and otherwise the answer typed at the terminal.

    Without a terminal, raises an InputError that names the flag to use.
    """
    options, flag = question.options, question.flag_template.format("...")
    if use_default and options:
        notice = f"{question.text} Using {options[0]}. To change that, pass {flag}"
        print(escape_control_characters(notice), file=sys.stderr)
        return options[0]
    if not sys.stdin.isatty():
        message = f"{question.text} Say with {flag}."
        if options:
            message = (
                f"{question.text} The options are: {', '.join(options)}. Say with {flag}, or use the first with --yes."
            )
        raise InputError(escape_control_characters(message))
    lines = [question.text, *[f"  {number}  {option}" for number, option in enumerate(options, 1)]]
    print(*map(escape_control_characters, lines), sep="\n")
    try:
        answer = input("Enter a number or another value [1]: " if options else "> ").strip() or ("1" if options else "")
    except EOFError:
        raise InputError("the input ended before the question was answered.") from None
    return options[int(answer) - 1] if answer.isdecimal() and 0 < int(answer) <= len(options) else answer
