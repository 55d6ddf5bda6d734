"""Stands in for a framework's methods while it trains."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """On an instance, this hides a method of its class, and so comes before those of all subclasses."""
    has_own = name in vars(owner)
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if has_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """The wrapper gets the method that it replaces, and then that method's arguments."""
    return replaced(owner, name, partial(wrapper, getattr(owner, name)))


def wrapped_method(kind: type, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """For all instances of a class. The wrapper gets the function that it replaces, and then the instance."""
    stock = getattr(kind, name)

    @wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    return replaced(kind, name, method)
