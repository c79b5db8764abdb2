"""Run an unchanged Accelerate or Trainer script, sharded. It takes torchrun's options."""

import json
import os
import signal
from argparse import REMAINDER, ArgumentParser, Namespace
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from zeroshard import ConfigError
from zeroshard._config import explain, resolve
from zeroshard._config.messages import plain
from zeroshard._config.translation import convert

_RUNNER = Path(__file__).parents[1] / "hf" / "_run.py"


def register(commands: Any) -> None:
    """With no prefix for options, the outer parser hands all arguments over, and only `launch` loads torchrun's."""
    parser = commands.add_parser("launch", help=__doc__, add_help=False, prefix_chars="\0")
    parser.add_argument("words", nargs=REMAINDER)
    parser.set_defaults(run=lambda arguments: run(arguments.words))


def run(words: list[str]) -> int:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    arguments = _parse(torchrun.get_args_parser(), words)
    try:
        torchrun.run(arguments)
    except ChildFailedError as error:  # torchrun has named the rank, and the rank has said why
        return _status(failure.exitcode for failure in error.failures.values())
    except SignalException as error:  # the ranks have been sent it, and have ended
        return 128 + error.sigval
    except ValueError as error:
        raise ConfigError(str(error)) from None
    return 0


def _parse(parser: ArgumentParser, words: list[str]) -> Namespace:
    """torchrun's arguments, with `_run.py` in the script's place."""
    # With abbreviations, an option of the script's such as --log is an error, for being short for several of these.
    parser.prog, parser.description, parser.allow_abbrev = "zeroshard launch", __doc__, False
    ours = parser.add_argument_group("sharding")
    ours.add_argument("--stage", type=int, choices=(1, 2, 3), help="overrides the file's; unset, 2 or the budget's")
    ours.add_argument(
        "--memory-budget",
        "--memory_budget",
        metavar="SIZE",
        help="each rank's device memory, such as 20GiB or auto; what is left unset is chosen to fit",
    )
    ours.add_argument("--config", metavar="FILE", help="settings, in our form, DeepSpeed's or Accelerate's")
    arguments = parser.parse_args(words)
    settings = {name: value for name in ("stage", "memory_budget") if (value := getattr(arguments, name)) is not None}
    if arguments.config is None:
        resolve(None, settings)  # a fault shows here, once, before any rank starts
    else:
        values = _read(arguments.config, settings)
        defaults = _torchrun_defaults(values, arguments.standalone)
        arguments = parser.parse_args([*(f"--{name}={value}" for name, value in defaults.items()), *words])
        if (gpus := values.get("gpu_ids")) not in (None, "all"):
            os.environ["CUDA_VISIBLE_DEVICES"] = str(gpus)
    _check_runnable(arguments)
    options = {"config": arguments.config, "settings": settings, "module": arguments.module}
    arguments.training_script_args[:0] = [json.dumps(options), arguments.training_script]
    arguments.training_script, arguments.module, arguments.run_path = str(_RUNNER), False, False
    return arguments


def _read(path: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The file's values by key, once it has been checked."""
    try:
        explanation = explain(path)
    except ConfigError:  # unless --stage resolves a contradiction, `resolve` raises again
        resolve(path, settings)
        return {}
    resolve(explanation.config or path, settings)  # a file with a refused key has no config, and raises here
    return {found.key: found.value for found in explanation.findings if found.value is not None}


def _torchrun_defaults(values: Mapping[str, Any], standalone: bool) -> dict[str, Any]:
    """What Accelerate's YAML says of the ranks, as options that those on the command line override."""

    def number(key: str) -> int:
        try:
            return convert(NonNegativeInt, values.get(key, 0) if values.get(key) != -1 else 0)
        except ValueError as error:
            raise ConfigError(f"{key}: {error}") from None

    processes, hosts = number("num_processes"), number("num_machines") or 1
    if processes % hosts:
        raise ConfigError(f"num_processes counts all hosts' ranks, and {processes} is no multiple of {hosts} hosts.")
    defaults: dict[str, Any] = {"nproc-per-node": processes // hosts} if processes else {}
    if hosts > 1 and not standalone:
        defaults |= {"nnodes": hosts, "node-rank": number("machine_rank")}
        address, port = values.get("main_process_ip"), number("main_process_port") or 29500
        if address and values.get("rdzv_backend", "static") != "static":
            defaults |= {"rdzv-backend": values["rdzv_backend"], "rdzv-endpoint": f"{address}:{port}"}
        elif address:
            defaults |= {"master-addr": address, "master-port": port}
    return defaults


def _check_runnable(arguments: Namespace) -> None:
    if arguments.no_python:
        raise ConfigError("--no-python cannot be used: sharding is switched on inside the script's own process.")
    if not arguments.module and not os.path.exists(arguments.training_script):
        raise ConfigError(f"There is no script {plain(arguments.training_script)}.")
    if missing := [name for name in ("accelerate", "transformers") if find_spec(name) is None]:
        raise ConfigError(f"launch needs {' and '.join(missing)}. Run `pip install 'zeroshard[hf]'`.")


def _status(codes: Iterable[int]) -> int:
    """The cause's: once a rank has failed, the others raise a `RankError`, which gives 1, or torchrun ends them."""
    code = min(codes, key=lambda code: (code == -signal.SIGTERM, code == 1))
    return code if code > 0 else 128 - code
