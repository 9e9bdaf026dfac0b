"""Turns a block, a function, a class's methods or an iterable's fetches into an action."""

from __future__ import annotations

import functools
import inspect
from collections import abc
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar, cast

from pipeline.core.errors import InputError, did_you_mean
from pipeline.profiling.actions.calls import Call, strand

Function = TypeVar("Function", bound=Callable[..., Any])
Item = TypeVar("Item")
NewCall = Callable[[str], Call]


def require_action(action: object) -> str:
    if not isinstance(action, str) or not action:
        raise InputError(
            f"an action's name must be a non-empty string, such as 'step', not {action!r}"
        )
    return action


class Action:
    """A context manager and a decorator. It can be reused, even while it is in use."""

    def __init__(self, new_call: NewCall, name: str | None) -> None:
        self._new_call = new_call
        self._name = name
        self._open: list[tuple[Hashable, Call]] = []

    def __enter__(self) -> None:
        call, entered_by = self._new_call(require_action(self._name)), strand()
        call.__enter__()
        self._open.append((entered_by, call))

    def __exit__(self, *_: object) -> None:
        current, entries = strand(), self._open[::-1]
        # A generator that holds the block open may be closed by another thread.
        entry = next((entry for entry in entries if entry[0] == current), entries[0])
        self._open.remove(entry)
        entry[1].leave_and_finish()

    def __call__(self, function: Function) -> Function:
        if isinstance(function, type):
            raise InputError(
                f"{function.__name__} is a class. Name its methods: profile_methods('forward')."
            )
        if isinstance(function, staticmethod | classmethod):
            return cast(Function, type(function)(self(function.__func__)))
        if not callable(function):
            raise InputError(f"only a function can be decorated, not a {type(function).__name__}")
        name = self._name or getattr(function, "__qualname__", type(function).__name__)
        wrapper = _wrapper_of(
            function, functools.partial(self._new_call, name.split("<locals>.")[-1])
        )
        # A callable object's attributes are its state, so copies of them would go stale.
        updated = functools.WRAPPER_UPDATES if inspect.isroutine(function) else ()
        return cast(Function, functools.update_wrapper(wrapper, function, updated=updated))


def wrap_methods(owner: type, names: Sequence[str], new_call: NewCall) -> None:
    """An inherited method is wrapped only on `owner`. After an error, the class is unchanged."""
    if not isinstance(owner, type):
        raise InputError(
            f"profile_methods decorates a class, not a {type(owner).__name__}. For one object, "
            "write: model.forward = profiler.profile('forward')(model.forward)"
        )
    methods = {name: _method(owner, name) for name in names}
    for name, method in methods.items():
        setattr(owner, name, Action(new_call, f"{owner.__name__}.{name}")(method))


class Fetches(Generic[Item]):
    """An iterable in which each fetch is one call. It can be iterated as often as `items` can."""

    def __init__(self, items: Iterable[Item], new_call: Callable[[], Call]) -> None:
        self._items = items
        self._new_call = new_call

    def __iter__(self) -> Iterator[Item]:
        iterator = None
        while True:
            call = self._new_call()
            try:
                with call:
                    # A loader starts its workers here, which counts as fetching.
                    if iterator is None:
                        iterator = iter(self._items)
                    fetched = [next(iterator)]
            except StopIteration:
                return
            except BaseException:
                call.finish()
                raise
            call.finish()
            yield fetched.pop()  # popped, so that it is not held during the next fetch

    def __len__(self) -> int:
        return len(cast(Sized, self._items))

    def __getattr__(self, name: str) -> Any:
        """Pass on attributes, such as a loader's `dataset` and `sampler`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._items, name)

    def __bool__(self) -> bool:
        return not isinstance(self._items, Sized) or len(self) > 0


def _method(owner: type, name: str) -> Any:
    members = {key: member for base in owner.__mro__[::-1] for key, member in vars(base).items()}
    if name not in members:
        known = (key for key, it in members.items() if _is_method(it) and not key.startswith("_"))
        raise InputError(f"{owner.__name__} has no method '{name}'. {did_you_mean(name, known)}")
    if not _is_method(members[name]):
        kind = type(members[name]).__name__
        raise InputError(f"{owner.__name__}.{name} is a {kind}, not a method")
    return members[name]


def _is_method(member: Any) -> bool:
    binds = callable(member) and hasattr(type(member), "__get__")
    return binds or isinstance(member, classmethod)


def _wrapper_of(function: Callable[..., Any], new_call: Callable[[], Call]) -> Callable[..., Any]:
    """Wrap a function so that its real work is measured, which for a generator or a coroutine
    happens after the call.

    The wrapper is the same kind of function, since frameworks check that with `inspect`.
    """
    hides_generator = inspect.isgeneratorfunction(inspect.unwrap(function))

    def plain(*args: Any, **kwargs: Any) -> Any:
        call = new_call()
        try:
            with call:
                value = function(*args, **kwargs)
        except BaseException:
            call.finish()
            raise
        # Another decorator, or an object's `__call__`, can hide the kind of function.
        if inspect.iscoroutine(value):
            return _awaited(value, call)
        if hides_generator and inspect.isgenerator(value):
            return _iterated(value, call)
        call.finish()
        return value

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await _awaited(function(*args, **kwargs), new_call())

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from _iterated(function(*args, **kwargs), new_call()))

    async def async_generator(*args: Any, **kwargs: Any) -> abc.AsyncGenerator[Any, Any]:
        inner, call = function(*args, **kwargs), new_call()
        advance, given = inner.asend, None
        try:
            while True:
                with call:
                    made = [await advance(given)]
                try:
                    advance, given = inner.asend, (yield made.pop())
                except BaseException as thrown:
                    advance, given = inner.athrow, thrown
        except StopAsyncIteration:
            return
        finally:
            call.finish()

    if inspect.isasyncgenfunction(function):
        return async_generator
    if inspect.isgeneratorfunction(function):
        return generator
    return coroutine if inspect.iscoroutinefunction(function) else plain


async def _awaited(inner: abc.Awaitable[Any], call: Call) -> Any:
    try:
        with call:
            return await inner
    finally:
        call.finish()


def _iterated(inner: Generator[Any, Any, Any], call: Call) -> Generator[Any, Any, Any]:
    advance: Callable[[Any], Any] = inner.send
    given = None
    try:
        while True:
            with call:
                made = [advance(given)]
            try:
                advance, given = inner.send, (yield made.pop())  # popped, so as not to hold it
            except BaseException as thrown:  # `close` throws too
                advance, given = inner.throw, thrown
    except StopIteration as end:
        return end.value
    finally:
        call.finish()
