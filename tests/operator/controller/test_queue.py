import asyncio
import re
from contextlib import asynccontextmanager

from llm_operator.controller.queue import WorkQueue
from llm_operator.errors import ClusterError


@asynccontextmanager
async def run_queue(handle_key, **options):
    queue = WorkQueue(handle_key, **options)
    workers = asyncio.create_task(queue.run())
    try:
        async with asyncio.timeout(30):
            yield queue
    finally:
        workers.cancel()


async def test_queue_serializes_each_key_and_reprocesses_dirty_keys():
    started, proceed = asyncio.Queue(), asyncio.Event()

    async def handle_key(key):
        started.put_nowait(key)
        await proceed.wait()

    async with run_queue(handle_key) as queue:
        queue.add("a")
        queue.add("a")
        assert await started.get() == "a"
        for key in "aab":
            queue.add(key)
        assert await started.get() == "b"
        proceed.set()
        assert await started.get() == "a"
        queue.add("c")
        assert await started.get() == "c"


async def test_urgent_key_bypasses_backlog_and_is_handled_once():
    started, proceed = asyncio.Queue(), asyncio.Event()

    async def handle_key(key):
        started.put_nowait(key)
        await proceed.wait()

    async with run_queue(handle_key, worker_count=1) as queue:
        for key in "abcd":
            queue.add(key)
        assert await started.get() == "a"
        queue.add("c", is_urgent=True)
        assert await started.get() == "c"
        proceed.set()
        assert [await started.get() for _ in range(2)] == ["b", "d"]


async def test_backoff_doubles_to_limit_and_resets_on_success(caplog):
    outcomes = iter([False, False, False, False, True, False, True])
    succeeded = asyncio.Queue()

    async def handle_key(key):
        if not next(outcomes):
            raise ClusterError("down")
        succeeded.put_nowait(key)

    async with run_queue(handle_key, base_backoff=0.001, max_backoff=0.004) as queue:
        for _ in range(2):
            queue.add("a")
            await succeeded.get()
    delays = re.findall(r"a: down; trying again in (\S+) s", caplog.text)
    assert delays == ["0.001", "0.002", "0.004", "0.004", "0.001"]


async def test_key_in_backoff_does_not_occupy_worker(caplog):
    handled = asyncio.Queue()

    async def handle_key(key):
        if key == "bad":
            raise KeyError("a bug")
        handled.put_nowait(key)

    async with run_queue(handle_key, worker_count=1, base_backoff=3600) as queue:
        queue.add("bad")
        queue.add("good")
        assert await handled.get() == "good"
    assert "Traceback" in caplog.text


async def test_key_is_requeued_after_returned_delay():
    handled = asyncio.Queue()

    async def handle_key(key):
        handled.put_nowait(key)
        return 0.001

    async with run_queue(handle_key) as queue:
        queue.add("a")
        assert [await handled.get() for _ in range(3)] == ["a"] * 3
