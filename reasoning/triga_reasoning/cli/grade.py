"""`triga grade`."""

import asyncio
import json
from typing import Any


def add_grade(commands: Any) -> None:
    parser = commands.add_parser("grade", help="grade completions against gold answers")
    parser.add_argument("file", metavar="FILE", help='JSON Lines with "completion" and "gold"; - is standard input')
    parser.set_defaults(run=grade)


def grade(file: str) -> None:
    """Print a verdict for each row, in order. Nothing is printed if any row is malformed."""
    from triga import UserError
    from triga_reasoning import data, grader
    from triga_reasoning.data.formats.textfile import json_rows

    cases = []
    for number, row in json_rows(file):
        completion, gold = row.get("completion"), data.answer_text(row.get("gold"))
        if not isinstance(completion, str) or gold is None:
            lacks = 'answer under "gold"' if isinstance(completion, str) else 'text under "completion"'
            raise UserError(f"{file}:{number} has no {lacks}. Its keys are: {', '.join(row)}.")
        cases.append((completion, grader.final_answer(gold) or gold))
    if not cases:
        raise UserError(f"{file} has no rows.")
    asyncio.run(_print_verdicts(cases))


async def _print_verdicts(cases: list[tuple[str, str]]) -> None:
    from triga_reasoning.grader import Grader

    grader = Grader()
    try:
        for verdict in [asyncio.create_task(grader.grade(*case)) for case in cases]:
            print(json.dumps((await verdict)._asdict()))
    finally:
        await grader.close()
