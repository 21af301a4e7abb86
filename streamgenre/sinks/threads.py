"""Runs blocking calls on daemon threads. Unlike the threads of an executor, they do not delay interpreter exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


def run_in_daemon_thread(function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Future[Result]:
    future: Future[Result] = Future()

    def set_result() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=set_result, daemon=True).start()
    return future
