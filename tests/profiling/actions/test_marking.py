"""The ways to mark an action, which all profilers share."""

import asyncio
import copy
import functools
import inspect
import pickle
import subprocess
import sys
import threading
import weakref

import pytest
import torch

from pipeline import InputError, profiling
from pipeline.profiling import DurationProfiler, NoOpProfiler


def totals(profiler):
    rows = profiler.result().tables["actions"]
    return {row["action"]: (row["count"], row["total_seconds"]) for row in rows}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "NoOpProfiler",
        "DurationProfiler",
        "CpuMemoryProfiler",
        "GpuMemoryProfiler",
        "MemrayProfiler",
    ],
)
def test_every_profiler_takes_every_form_and_refuses_the_same_mistakes(name):
    with getattr(profiling, name)() as profiler:

        @profiler.profile_methods("twice")
        class Worker:
            def twice(self, x):
                return 2 * x

        profiler.start("all")
        with profiler.profile("block"):
            items = list(profiler.profile_iterable(range(3), "fetch"))
        assert profiler.profile(sum)(map(Worker().twice, items)) == 6
        with pytest.raises(InputError, match="'all' was started already"):
            profiler.start("all")
        with pytest.raises(InputError, match=r"not started[^']*'all'"):
            profiler.stop("al")
        profiler.stop("all")
        with pytest.raises(InputError, match=r"Call start\('all'\) first"):
            profiler.stop("all")
        with pytest.raises(KeyError), profiler.profile("all"):
            raise KeyError

    assert (profiler.summary() == "") == (name == "NoOpProfiler")


def test_only_the_profilers_that_need_torch_import_it():
    code = (
        "import sys, pipeline.profiling as p\n"
        "for it in p.NoOpProfiler, p.DurationProfiler, p.CpuMemoryProfiler, p.MemrayProfiler:\n"
        "    with it() as profiler, profiler.profile('a'): pass\n"
        "    profiler.summary()\n"
        "sys.exit('torch' in sys.modules)"
    )

    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_name_loads():
    assert [getattr(profiling, name).__name__ for name in profiling.__all__] == profiling.__all__
    assert set(profiling.__all__) <= set(dir(profiling))
    assert not hasattr(profiling, "Missing")


def test_the_no_op_profiler_writes_nothing(tmp_path, capsys):
    with NoOpProfiler(tmp_path, summary_every=1) as profiler, profiler.profile("a"):
        profiler.step()

    assert (list(tmp_path.iterdir()), capsys.readouterr().out) == ([], "")


def test_an_exception_ends_the_action_and_goes_on(profiler, clock):
    @profiler.profile("work")
    def work():
        clock.spend(2)
        raise KeyboardInterrupt

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            work()
        clock.spend(50)

    assert totals(profiler) == {"work": (2, 4)}


def test_closing_ends_what_was_left_started(profiler, clock):
    with pytest.raises(KeyError), profiler:
        profiler.start("work")
        clock.spend(3)
        raise KeyError

    assert totals(profiler) == {"work": (1, 3)}


def test_a_decorated_function_keeps_its_signature_and_gives_its_name(profiler):
    def scale(x: int, *, by: int = 2) -> int:
        """Scales."""
        return x * by

    for wrapped in (profiler.profile(scale), profiler.profile()(scale)):
        assert inspect.signature(wrapped) == inspect.signature(scale)
        assert (wrapped.__name__, wrapped.__doc__, wrapped(3, by=4)) == ("scale", "Scales.", 12)
    assert totals(profiler) == {"scale": (2, 0)}


def test_a_recursive_call_is_part_of_the_outermost(profiler, clock):
    action = profiler.profile("block")

    @profiler.profile
    def descend(depth):
        with action:
            clock.spend(1)
            if depth:
                descend(depth - 1)
            clock.spend(1)

    descend(3)

    assert totals(profiler) == {"descend": (1, 8), "block": (1, 8)}


def test_methods_of_every_sort_and_inherited_ones(profiler, clock):
    class Base:
        def inherited(self):
            clock.spend(1)

        @classmethod
        def make(cls):
            clock.spend(2)
            return cls

    @profiler.profile_methods("inherited", "make", "static", "cached", "__call__")
    class Child(Base):
        @staticmethod
        def static(seconds):
            clock.spend(seconds)

        @functools.cache  # noqa: B019
        def cached(self):
            clock.spend(16)

        def __call__(self):
            clock.spend(32)

    class Grandchild(Child):
        pass

    child = Grandchild()
    for call in (Base().inherited, Base.make, child.inherited, child.cached, child.cached, child):
        call()
    child.static(4)
    Child.static(4)

    assert Grandchild.make() is Grandchild
    assert totals(profiler) == {
        "Child.inherited": (1, 1),
        "Child.make": (1, 2),
        "Child.static": (2, 8),
        "Child.cached": (2, 16),
        "Child.__call__": (1, 32),
    }


def test_a_module_with_a_profiled_forward_still_runs_and_copies(profiler):
    @profiler.profile_methods("forward")
    class Net(torch.nn.ReLU):
        pass

    assert copy.deepcopy(Net())(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
    assert totals(profiler) == {"Net.forward": (1, 0)}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("step", "setp"), "has no method 'setp'. Did you mean 'step'"),
        (("step", "size"), "Loop.size is a property, not a method"),
        ((), "names as separate arguments"),
        ((["step"],), "names as separate arguments"),
    ],
)
def test_a_wrong_method_is_refused_and_the_class_is_left_alone(profiler, names, message):
    class Loop:
        size = property(len)

        def step(self):
            pass

    before = dict(vars(Loop))
    with pytest.raises(InputError, match=message):
        profiler.profile_methods(*names)(Loop)

    assert dict(vars(Loop)) == before


def test_other_misuse_is_refused(profiler):
    with pytest.raises(InputError, match="is a class"):
        profiler.profile("a")(dict)
    with pytest.raises(InputError, match=r"profile_methods.*class.*ReLU"):
        profiler.profile_methods("forward")(torch.nn.ReLU())
    with pytest.raises(InputError, match="must be a non-empty string"), profiler.profile():
        pass
    with pytest.raises(InputError, match="iterable comes first"):
        profiler.profile_iterable("fetch", [1, 2])


def test_a_generator_is_one_call_without_its_consumers_time(profiler, clock):
    @profiler.profile
    def echo():
        clock.spend(1)
        sent = yield "first"
        try:
            yield sent
        except KeyError:
            clock.spend(2)
            yield "caught"
        clock.spend(4)
        return "end"

    running = echo()
    seen = [next(running)]
    clock.spend(100)
    seen += [running.send("sent"), running.throw(KeyError())]
    with pytest.raises(StopIteration, match="end"):
        next(running)

    assert inspect.isgeneratorfunction(echo) and seen == ["first", "sent", "caught"]
    assert totals(profiler) == {"echo": (1, 7)}


def test_generators_that_alternate_and_are_closed_early(profiler, clock):
    @profiler.profile
    def count(seconds):
        try:
            while True:
                clock.spend(seconds)
                yield
        finally:
            clock.spend(100)

    first, second = count(1), count(10)
    for running in (first, second, first):
        next(running)
    first.close()
    second.close()

    row = profiler.result().tables["actions"][0]
    assert (row["count"], row["min_seconds"], row["max_seconds"]) == (2, 102, 110)


def test_coroutines_that_overlap_and_an_asynchronous_generator(profiler, clock):
    @profiler.profile
    async def wait(event):
        await event.wait()
        return "done"

    @profiler.profile
    async def stream():
        for item in range(2):
            await asyncio.sleep(0)
            clock.spend(1)
            yield item

    async def main():
        event, tasks = asyncio.Event(), []
        for _ in range(2):
            tasks.append(asyncio.create_task(wait(event)))
            await asyncio.sleep(0)
            clock.spend(5)
        event.set()
        seen = await asyncio.gather(*tasks)
        async for item in stream():
            seen.append(item)
            clock.spend(100)
        return seen

    assert inspect.iscoroutinefunction(wait) and inspect.isasyncgenfunction(stream)
    assert asyncio.run(main()) == ["done", "done", 0, 1]
    assert totals(profiler) == {"wait": (2, 10 + 5), "stream": (1, 2)}


def test_a_generator_or_coroutine_behind_another_decorator(profiler, clock):
    def hidden(function):
        return functools.wraps(function)(lambda: clock.spend(1) or function())

    @profiler.profile
    @hidden
    def items():
        yield clock.spend(2)

    @profiler.profile
    @hidden
    async def fetch():
        clock.spend(4)

    list(items())
    asyncio.run(fetch())

    assert totals(profiler) == {"items": (1, 3), "fetch": (1, 5)}


def test_each_fetch_is_a_call_in_every_epoch(profiler, clock):
    class Loader:
        def __len__(self):
            return 3

        def __iter__(self):
            clock.spend(10)
            return (clock.spend(1) or item for item in "abc")

    loader, seen = profiler.profile_iterable(Loader(), "fetch"), ""
    for _ in range(2):
        for item in loader:
            seen += item
            clock.spend(100)

    assert (len(loader), seen) == (3, "abcabc")
    assert totals(profiler) == {"fetch": (6, 26)}


def test_an_iterator_can_be_advanced_by_hand_and_its_items_are_not_held(profiler):
    fetches = profiler.profile_iterable((torch.zeros(1) for _ in range(2)), "fetch")
    first = weakref.ref(next(fetches))

    assert first() is None
    assert len(list(fetches)) == 1 and totals(profiler) == {"fetch": (2, 0)}


def test_a_fetch_that_fails_is_counted_and_raises(profiler):
    with pytest.raises(ZeroDivisionError):
        list(profiler.profile_iterable((1 / x for x in (1, 0)), "fetch"))

    assert totals(profiler) == {"fetch": (2, 0)}


def test_threads_run_the_same_action_at_once():
    own = threading.local()
    profiler = DurationProfiler(clock=lambda: own.now)
    shared, all_inside = profiler.profile("block"), threading.Barrier(4, timeout=60)

    def work(seconds):
        own.now = 0
        for _ in range(200):
            profiler.start("started")
            with shared:
                all_inside.wait()
                own.now += seconds
            profiler.stop("started")

    threads = [threading.Thread(target=work, args=[seconds]) for seconds in (1, 2, 3, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    assert totals(profiler) == {"started": (800, 2000), "block": (800, 2000)}


def test_an_action_is_stopped_where_it_was_started(profiler):
    thread = threading.Thread(target=profiler.start, args=["work"])
    thread.start()
    thread.join()

    with pytest.raises(InputError, match="another thread"):
        profiler.stop("work")


@pytest.mark.parametrize("name", ["DurationProfiler", "CpuMemoryProfiler"])
def test_a_profiler_can_go_to_a_loaders_worker(name):
    profiler = getattr(profiling, name)()
    with profiler.profile("a"):
        pass

    assert pickle.loads(pickle.dumps(profiler)).result() == profiler.result()
