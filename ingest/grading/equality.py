"""Whether two mathematical expressions are equal, by `math-verify`, in a child process with a time limit.

The library's own limit is a signal handler, which works only in a main thread. `multiprocessing` is no help either,
as a Dask worker may not use it. So this file is also the child's program, and imports nothing of the project there.
"""

import atexit
import json
import os
import re
import signal
import subprocess
import sys
import threading
from functools import cache, lru_cache
from typing import Any

_CPU_SECONDS = 3  # not the clock's, so that a busy machine gives the same labels
_lock = threading.Lock()


@lru_cache(maxsize=2**16)
def are_equal(reference: str, stated: str) -> bool | None:
    """Compare two expressions in LaTeX. None if one is not understood, is the other rounded, or takes too long."""
    if "".join(reference.split()) == "".join(stated.split()):
        return True
    with _lock:
        child = _child(os.getpid())
        try:
            print(json.dumps([reference, stated]), file=child.stdin, flush=True)
            line = child.stdout.readline()
        except BaseException:  # its reply would be taken for the next one's
            _end(child)
            raise
        if not line:
            _end(child)
    return json.loads(line or "null")


@cache
def _child(parent: int) -> Any:
    command = [sys.executable, "-P", __file__]
    child: Any = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    atexit.register(_end, child)
    if (greeting := child.stdout.readline().strip()) != "ready":
        _end(child)
        raise ModuleNotFoundError(f"math-verify does not start: {greeting}", name="math-verify")
    return child


def _end(child: Any) -> None:
    _child.cache_clear()
    with child:
        child.kill()


@cache
def _parsed(latex: str) -> Any:
    import math_verify

    is_plain = re.fullmatch(r"-?\d+(\.\d+)?", latex)  # for which the library has a far quicker reader
    reader = math_verify.ExprExtractionConfig() if is_plain else math_verify.LatexExtractionConfig()
    text = latex if is_plain else f"$${latex}$$"
    return math_verify.parse(text, [reader], "no_fallback", "first_match", parsing_timeout=None)


def _compare(reference: str, stated: str) -> bool | None:
    from math_verify import verify

    if not (_parsed(reference) and _parsed(stated)):
        return None
    (wanted,), (given,) = _parsed(reference), _parsed(stated)
    decimals = [len(part) for part in re.findall(r"\d\.(\d+)", f"{reference} {stated}")]
    if all(getattr(value, "is_number", False) for value in (wanted, given)):
        first, second = (value.doit().evalf(30) for value in (wanted, given))
        # The library rounds to six decimals, at which all small numbers are equal.
        if 0 < (size := max(abs(first), abs(second))) < 0.1:
            gap = abs(first - second) / size
            return True if gap < 1e-6 else None if decimals and gap < 0.02 else False
    if verify(wanted, given, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True):
        return True
    is_rounded = decimals and verify(wanted, given, min(decimals), timeout_seconds=None)
    return None if is_rounded else False


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        _compare(r"\frac{1}{2}", "0.5")
    except Exception as error:
        sys.exit(print(repr(error)))
    print("ready", flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # with no handler, the kernel ends the process
        try:
            verdict = _compare(*json.loads(line))
        except Exception:  # SymPy raises all kinds
            verdict = None
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    _serve()
