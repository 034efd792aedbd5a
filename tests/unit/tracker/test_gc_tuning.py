import asyncio
import gc
import weakref

from fleetrpc.tracker import gc_tuning


class Cycle:
    def __init__(self):
        self.itself = self


async def test_cycles_are_freed_although_pythons_own_collector_is_off(monkeypatch):
    monkeypatch.setattr(gc_tuning, "_CHECK_SECONDS", 0.01)
    collecting, freed = asyncio.create_task(gc_tuning.collect_garbage()), asyncio.Event()
    await asyncio.sleep(0)
    try:
        assert not gc.isenabled()
        weakref.finalize(Cycle(), freed.set)
        await asyncio.wait_for(freed.wait(), 40)
    finally:
        collecting.cancel()
        await asyncio.wait([collecting])
        gc.unfreeze()
    assert gc.isenabled()
