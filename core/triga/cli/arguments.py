"""The `triga` command: arguments in, exit status out."""

import argparse
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import entry_points, version
from types import TracebackType
from typing import NoReturn

from triga_envs import output
from triga_envs.errors import RunError, Signalled, Stopped, UserError, first_line, is_out_of_memory, suggest

_LINGER_S = 5


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized"):
            message += ". Settings are written key=value, as in smoke=true"
        raise UserError(f"{message}. See `{self.prog} --help`.")


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(_redact(f"warning: {record.getMessage()}"), file=sys.stderr)  # the live progress line swaps sys.stderr


def _redact(message: str) -> str:
    from triga.config.references import redact  # `triga --help` need not load the settings.

    return redact(message)


def _print_traceback(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    print(_redact("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def lazy(name: str, module: str = "triga.cli.commands") -> Callable[..., None]:
    """Return a command's function, which imports its module only when it is called.

    These commands' work is in the files that they write, so a dead stdout does not stop them.
    """

    def run(**arguments: object) -> None:
        output.never_fail("stdout")
        getattr(import_module(module), name)(**arguments)

    return run


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")


def add_step(parser: argparse.ArgumentParser) -> None:
    def step(text: str) -> int | str:
        if text != "best" and not text.isdecimal():
            raise argparse.ArgumentTypeError(f"{text} is neither a step's number nor `best`")
        return text if text == "best" else int(text)

    parser.add_argument(
        "--step", type=step, metavar="N|best", help="which of a run's checkpoints to use. Default: the newest"
    )


def _add_deployment(commands: argparse._SubParsersAction) -> None:
    export = commands.add_parser("export", help="write a run's policy in the layout that other programs load")
    export.add_argument("target", metavar="RUN")
    export.add_argument("--to", required=True, metavar="DIR", help="a new folder")
    add_step(export)
    exact = "of the tensors that training changed. The default, float32, keeps every update"
    export.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help=exact)
    export.add_argument("--adapter", action="store_true", help="a language model's LoRA alone, and not merged")
    add_overrides(export)
    export.set_defaults(run=lazy("export", "triga.cli.deploy"))
    serve = commands.add_parser("serve", help="serve an export, a run's checkpoint or a recipe's policy")
    serve.add_argument("target", metavar="DIR|RECIPE")
    serve.add_argument("--host", default="127.0.0.1", metavar="H", help="default: this machine alone")
    serve.add_argument("--port", type=int, default=8000, metavar="N", help="default: 8000. 0 takes any that is free")
    serve.add_argument(
        "--api-key",
        metavar="KEY",
        help="refuse clients that do not send it. Prefer TRIGA_API_KEY, which `ps` does not show",
    )
    add_step(serve)
    add_overrides(serve)
    serve.set_defaults(run=lazy("serve", "triga.cli.deploy"))


def _add_train_options(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values, as in optim.lr=1e-4,3e-4")
    parser.set_defaults(run=lazy("train"))


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `triga` command, and return its exit status."""
    parser = _Parser(prog="triga", description="Reinforcement learning for robot policies and language models.")
    parser.add_argument("--version", action="version", version=f"triga {version('triga')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    train = commands.add_parser("train", help="train a recipe, or resume it")
    train.add_argument("recipe", metavar="RECIPE", help="a name from `triga recipes`, or a YAML file")
    _add_train_options(train)
    evaluate = commands.add_parser("eval", help="evaluate a run's checkpoint, or a recipe before training")
    evaluate.add_argument("target", metavar="RUN|RECIPE")
    add_step(evaluate)
    add_overrides(evaluate)
    evaluate.set_defaults(run=lazy("evaluate", "triga.cli.evaluate"))
    plan = commands.add_parser(
        "plan", help="show where a recipe's workers would run and the memory they need, or advise on a run's placement"
    )
    plan.add_argument("recipe", metavar="RECIPE|RUN")
    add_overrides(plan)
    plan.set_defaults(run=lazy("show_plan"))
    _add_deployment(commands)
    report = commands.add_parser("report", help="write a run's report.html again, or compare several runs")
    report.add_argument("targets", nargs="+", metavar="RUN|SWEEP")
    report.add_argument(
        "--to", metavar="FILE", help="default: the run's or the sweep's own, or comparison.html for several"
    )
    report.set_defaults(run=lazy("command", "triga.results.report.page"))
    commands.add_parser("recipes", help="list the shipped recipes").set_defaults(run=lazy("list_recipes"))
    for plugin in entry_points(group="triga.commands"):
        plugin.load()(commands)

    def parse() -> argparse.Namespace:
        first, *rest = list(sys.argv[1:] if argv is None else argv) or ["--help"]
        if first.startswith("-"):
            return parser.parse_args([first, *rest])
        if first not in commands.choices:
            raise UserError(f"there is no command {first}. {suggest(first, commands.choices)}")
        return commands.choices[first].parse_intermixed_args(rest)

    return _run(parse)


def command() -> int:
    """Run `main` in a process that is only this command. After a failure, no thread that has hung keeps it alive."""
    status = main()
    if status:
        timer = threading.Timer(_LINGER_S, os._exit, [status])
        timer.daemon = True
        timer.start()
    return status


def train_script(default_recipe: str) -> int:
    """Run `triga train` with Hydra's flags, for the scripts under examples/."""
    parser = _Parser(description=f"Train {default_recipe}, or another recipe.")
    parser.add_argument("-cn", "--config-name", dest="recipe", default=default_recipe, metavar="RECIPE")
    _add_train_options(parser)
    return _run(parser.parse_intermixed_args)


def _run(parse: Callable[[], argparse.Namespace]) -> int:
    logger, handler = logging.getLogger("triga"), _Warnings()
    logger.addHandler(handler)
    logger.propagate = False
    output.never_fail("stderr")
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _print_traceback
    if sys.stdout is None:
        output.never_fail("stdout")
    elif sys.stdout is sys.__stdout__:
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        arguments = vars(parse())
        arguments.pop("run")(**arguments)
        sys.stdout.flush()
    except (UserError, RunError) as error:
        print(_redact(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except Stopped as stopped:
        print(_redact(str(stopped)), file=sys.stderr)
        return stopped.status
    except KeyboardInterrupt as interruption:
        number = interruption.signal if isinstance(interruption, Signalled) else signal.SIGINT
        print(f"Interrupted by {signal.Signals(number).name}.", file=sys.stderr, flush=True)
        os._exit(128 + number)  # All is closed by now, and a normal exit would wait for the engine's thread.
    except BrokenPipeError:  # as in `triga grade FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        sizes = "the policy, env.num_envs, rollout.groups or eval.episodes"
        print(
            f"error: this needs more memory than there is. Make {sizes} smaller. {first_line(error)}", file=sys.stderr
        )
        return 2
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
    return 0
