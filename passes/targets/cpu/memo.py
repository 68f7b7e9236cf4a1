"""Per-object memoization, since the cost model asks thousands of plans the same things often."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def remembered(method: Method) -> Method:
    """Cache a method's results for as long as its object lives. Callers must not mutate them."""
    name = f"_answers_of_{method.__name__}"

    @functools.wraps(method)
    def answer(self: object, *args: object) -> object:
        answers = self.__dict__.setdefault(name, {})
        if args not in answers:
            answers[args] = method(self, *args)
        return answers[args]

    return cast(Method, answer)
