"""Stands in for a framework's methods and functions."""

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


def wrapped_function(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """For a class or a module. The wrapper gets the function that it replaces, and then that function's arguments."""
    return replaced(owner, name, _around(getattr(owner, name), wrapper))


def wrap_for_good(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """The same, for the life of a process that a supervisor has started."""
    setattr(owner, name, _around(getattr(owner, name), wrapper))


def _around(stock: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    return method
