import os
import random

import pytest

from fleetrpc.client import LimitError
from lab import WITHOUT_TVM

MIB = 1 << 20


@pytest.fixture(scope="module")
def hidden():
    return *WITHOUT_TVM, "numpy"


def content(seed):
    return random.Random(seed).randbytes(MIB)


def sent(session, data, name="file"):
    """Upload through the cache, check what arrived, and give the bytes that travelled."""
    reports = [(0, 0)]
    session.upload(data, name, cache=True, progress=lambda *report: reports.append(report))
    assert reports[-1][0] == reports[-1][1]
    assert not isinstance(data, bytes) or session.download(name) == data
    return reports[-1][0]


def entries(lab):
    return [path for path in (lab.folder / "cache" / "sha256").iterdir() if not path.suffix]


def test_it_outlasts_sessions_and_restarts_and_sees_edits(lab):
    worker, folder = lab.start_worker(), lab.folder / "build"
    (folder / "empty").mkdir(parents=True)
    (folder / "tool").write_bytes(content(1))
    (folder / "tool").chmod(0o755)
    (folder / "data").write_bytes(content(2))
    assert sent(lab.request(), folder) == 2 * MIB
    worker.stop()
    lab.start_worker(state=None)
    session = lab.request()
    assert (sent(session, folder), session.listdir("file")) == (0, ["data", "empty", "tool"])
    assert session.get_function("evaluate")("os.access('file/tool', os.X_OK)")
    before = (folder / "data").stat()
    (folder / "data").write_bytes(content(3))
    os.utime(folder / "data", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (sent(session, folder), session.download("file/data")) == (MIB, content(3))


def test_it_stays_within_its_size_and_keeps_what_is_used(lab):
    lab.start_worker("w1", "--cache-size", "10M")
    session = lab.request()
    for seed in range(1, 31):
        assert (sent(session, content(seed)), sent(session, content(1))) == (MIB, 0)
        assert sum(path.stat().st_size for path in entries(lab)) <= 10 * MIB
    assert [sent(session, content(0) * 11) for _ in range(2)] == [11 * MIB] * 2
    assert len(entries(lab)) == 9


def test_a_changed_entry_is_never_served(lab):
    lab.start_worker()
    session = lab.request()
    sent(session, content(1))
    session.get_function("execute")("open('file', 'r+b').write(b'scribble')")
    assert sent(session, content(1)) == 0
    (entry,) = entries(lab)
    for damaged in content(1)[:1000], content(2):
        entry.write_bytes(damaged)
        assert sent(session, content(1)) == MIB
    entry.touch()
    assert sent(session, content(1)) == 0


def test_a_full_disk_is_an_error_and_leaves_no_entry(lab):
    lab.start_worker()
    with lab.client.request("board") as session:
        session.load_module(
            source="""
            import errno
            from fleetrpc.worker.storage.cache import Addition
            def half(chunks):
                yield next(chunks)[:1000]
                raise OSError(errno.ENOSPC, "No space left on device")
            store = Addition.store
            Addition.store = lambda self, digest, chunks: store(self, digest, half(chunks))
            """
        )
        with pytest.raises(LimitError, match=r"is full.*--cache-size"):
            sent(session, content(1))
    assert entries(lab) == []
    assert sent(lab.request(), content(1)) == MIB


def test_downloads_report_progress(session):
    session.upload(content(1) * 3, "file")
    reports = []
    session.download("file", progress=lambda *report: reports.append(report))
    assert reports == [(MIB * done, 3 * MIB) for done in (1, 2, 3)]
