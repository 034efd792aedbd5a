from fleetrpc.worker.host import disk
from fleetrpc.worker.host.disk import DiskMeter, disk_used


class Disk:
    """A disk of 10,000 bytes on which counting takes a second."""

    def __init__(self, monkeypatch):
        self.used = self.counts = self.now = 0
        monkeypatch.setattr(disk, "time", self)
        self.meter = DiskMeter(1000, self.count, lambda: 10_000 - self.used)

    def count(self):
        self.counts += 1
        return self.used

    def thread_time(self):
        return self.counts

    def monotonic(self):
        return self.now


def test_an_idle_session_is_not_counted_again(monkeypatch):
    idle = Disk(monkeypatch)
    for idle.now in range(600):
        idle.meter.used()
    assert idle.counts == 1


def test_growth_past_the_limit_is_counted_soon(monkeypatch):
    growing = Disk(monkeypatch)
    growing.meter.used()
    growing.used, growing.now = 1001, 10
    assert growing.meter.used() == 1001


def test_uploads_are_counted_only_at_the_limit(monkeypatch):
    filling = Disk(monkeypatch)
    while filling.meter.has_room_for(1):
        filling.used += 1
    assert (filling.used, filling.counts) == (1000, 2)


def test_two_names_of_one_file_count_once(tmp_path):
    (tmp_path / "one").write_bytes(bytes(1 << 20))
    before = disk_used([tmp_path])
    (tmp_path / "two").hardlink_to(tmp_path / "one")
    assert disk_used([tmp_path]) == before
