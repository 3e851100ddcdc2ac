"""A misspelt option is bad input like any other, so it raises a LabkitError."""

import inspect
from collections.abc import Callable, Collection
from difflib import get_close_matches
from functools import wraps
from typing import ParamSpec, TypeVar

from ..errors import LabkitError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class UnknownKeyword(LabkitError, TypeError):
    """Also a TypeError, which is what Python itself would raise."""

    @classmethod
    def of(cls, owner: str, name: str, known: Collection[str]) -> "UnknownKeyword":
        public = [each for each in known if each != "self" and not each.startswith("_")]
        nearest = get_close_matches(name, public, n=1)
        advice = f"did you mean {nearest[0]!r}?" if nearest else f"it takes {', '.join(public)}"
        return cls(f"{owner} has no argument {name!r}: {advice}")


def checks_keywords(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    known = inspect.signature(function).parameters
    owner = function.__qualname__.removesuffix(".__init__").removesuffix(".__call__")

    @wraps(function)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        for name in keywords:
            if name not in known:
                raise UnknownKeyword.of(owner, name, known)
        return function(*arguments, **keywords)

    return checked
