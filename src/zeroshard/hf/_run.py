"""What `zeroshard launch` starts on each rank: the user's script, as Python would have run it, and `enable`.

Libraries read variables such as HF_HOME as they are imported, and scripts set those in their first lines. So `enable`
waits for the script's first import of a library. None is half imported then.
"""

import builtins
import contextlib
import importlib
import json
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from typing import Any

_PASSED_OVER = {*sys.stdlib_module_names, "torch", "numpy"}  # they import none of Hugging Face's libraries


@contextlib.contextmanager
def _before_the_first_library(action: Callable[[], None]) -> Iterator[None]:
    """If the script imports none, at its end."""
    stock_import, stock_import_module, waiting = builtins.__import__, importlib.import_module, [action]

    def watched(stock: Callable[..., Any]) -> Callable[..., Any]:
        def importing(name: str, *args: Any, **kwargs: Any) -> Any:
            if waiting and name.partition(".")[0] in _PASSED_OVER:
                waiting.clear()
                try:
                    return stock(name, *args, **kwargs)
                finally:
                    waiting.append(action)
            act()
            return stock(name, *args, **kwargs)

        return importing

    def act() -> None:
        if waiting:
            builtins.__import__, importlib.import_module = stock_import, stock_import_module
            waiting.pop()()

    builtins.__import__, importlib.import_module = watched(stock_import), watched(stock_import_module)
    try:
        yield
    except SystemExit as ending:
        if not ending.code:
            act()
        raise
    act()


if __name__ == "__main__":
    _, options, *sys.argv = sys.argv
    given, target, start = json.loads(options), sys.argv[0], os.getcwd()
    if not sys.flags.safe_path:
        sys.path[0] = start if given["module"] else os.path.dirname(os.path.realpath(target))

    def _enable() -> None:
        from zeroshard.hf import enable

        with contextlib.chdir(start):  # the config's paths start from there
            enable(given["config"], **given["settings"])

    # The script's variables are kept until the process ends, as they would be.
    with _before_the_first_library(_enable):
        if given["module"]:
            variables = runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            variables = runpy.run_path(os.path.abspath(target), run_name="__main__")
