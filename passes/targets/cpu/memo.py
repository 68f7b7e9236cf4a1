"""The cost model asks each of thousands of plans the same few things many times."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def remembered(method: Method) -> Method:
    """As `functools.cache`, but the answers end with their object. Callers must not change them."""
    name = f"_answers_of_{method.__name__}"

    @functools.wraps(method)
    def answer(self: object, *args: object) -> object:
        answers = self.__dict__.setdefault(name, {})
        if args not in answers:
            answers[args] = method(self, *args)
        return answers[args]

    return cast(Method, answer)
