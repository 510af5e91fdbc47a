"""How one question's threads share its work."""

import threading

import pytest

from analyses.utils.execution import Execution


def test_an_idle_thread_helps_with_the_last_item():
    execution, together = Execution(threads=2), threading.Barrier(2, timeout=30)

    def inner(item):
        together.wait()  # passes only if two threads are inside this map
        return item * 10

    assert execution.map(lambda items: execution.map(inner, items), [[], [], [1, 2]]) == [[], [], [10, 20]]


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_nested_maps_keep_their_order_and_run_each_item_once(threads):
    execution, seen = Execution(threads), []

    def nest(path):
        if len(path) < 3:
            return [leaf for part in execution.map(nest, [path + digit for digit in "0123"]) for leaf in part]
        seen.append(path)
        return [path]

    assert nest("") == sorted(seen) == [a + b + c for a in "0123" for b in "0123" for c in "0123"]


def test_an_error_in_a_helped_map_reaches_the_caller():
    execution = Execution(threads=2)
    with pytest.raises(ZeroDivisionError):
        execution.map(lambda items: execution.map(lambda item: 1 / item, items), [[1], [3, 2, 1, 0, 5]])
