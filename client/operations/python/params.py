"""Weights by name. A weight travels when it is first asked for, and only if the worker's cache lacks it."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ....common.errors import WeightsError
from ....common.files.identity import stamp_of
from ....common.files.transfer import read_chunks
from ....common.ml.devices import parse_device
from ....common.ml.weights import Shard, Weight, read_shards
from ....common.suggestions import suggest
from ....common.wire.schema import to_plain
from ....common.wire.values import Part, Stream
from ...transport.calls import Calls
from ...transport.data_connection import DataConnection
from ..files.digests import Digests
from ..files.progress import ProgressOption, counted, reporting
from ..files.transfers import HostPath


class _Piece(NamedTuple):
    path: Path
    offset: int
    weight: Weight


@dataclasses.dataclass
class _Source:
    shards: list[Shard]
    device: str
    progress: ProgressOption
    names: set[str]  # without those that a later source has replaced

    def __post_init__(self) -> None:
        self.sent_on: dict[str, DataConnection] = {}  # once that has ended, the worker may have lost the weight
        self._stamps = {shard.path: stamp_of(shard.path.stat()) for shard in self.shards}

    def unsent(self, names: set[str]) -> set[str]:
        return {name for name in self.names & names if name not in self.sent_on or self.sent_on[name].ended}

    def pieces(self, names: set[str]) -> list[_Piece]:
        """Returns the pieces of files that hold these weights, or raises an error if such a file has changed.

        Offsets that were read from an older file would give wrong numbers, and no error.
        """
        pieces = [piece for shard in self.shards for piece in _pieces(shard, names)]
        for path in {piece.path for piece in pieces}:
            if stamp_of(path.stat()) != self._stamps[path]:
                raise WeightsError(f"{path} has changed since it was loaded; load it again")
        return pieces


class ParamsBase:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._sources: list[_Source] = []
        self._pool_is_exposed = False
        self._unusable: dict[str, str] = {}  # the dtype of each weight that cannot be made a tensor

    def names(self) -> list[str]:
        """Of all weights that were loaded, in their files' order."""
        shards = (shard for source in self._sources for shard in source.shards)
        return list(dict.fromkeys(weight.name for shard in shards for _, weight in shard.weights))

    def _expose_pool(self) -> None:
        """Code on the worker is about to see the pool, so nothing may be held back any more."""
        self._pool_is_exposed = True
        self._send(set(self.names()))

    def _send(self, names: set[str]) -> None:
        for source in self._sources:
            if wanted := source.unsent(names):
                self._send_pieces(source.pieces(wanted), source)
                source.sent_on |= dict.fromkeys(wanted, self._calls.connection)

    def _send_pieces(self, pieces: list[_Piece], source: _Source) -> None:
        places: list[int] = self._calls.call("fleetrpc.params.from_cache", _described(pieces), source.device)
        if lacking := [pieces[place] for place in places]:
            with reporting(source.progress, "weights") as report:
                data = Stream(counted(_read(lacking), report, sum(piece.weight.size for piece in lacking)))
                self._calls.call("fleetrpc.params.receive", _described(lacking), source.device, data)


class Params(ParamsBase):
    """A session's weights. Each travels when it is first asked for, and only if the worker's cache lacks it."""

    def load(self, path: HostPath, device: str = "cpu", *, lazy: bool = True, progress: ProgressOption = False) -> None:
        """Add the weights of a TVM tensor cache or of safetensors, in place of earlier ones with their names.

        Args:
            path: A folder, a manifest or a safetensors file, on this host.
            device: Where the tensors are to lie.
            lazy: If False, all are sent now.
            progress: As for `Session.upload`.

        Raises:
            WeightsError: The files cannot be read, or disagree with one another.
        """
        parse_device(device)
        shards = read_shards(Path(path).absolute())
        weights = {weight.name: weight for shard in shards for _, weight in shard.weights}
        for source in self._sources:
            source.names -= weights.keys()
        names = {name for name, weight in weights.items() if weight.is_usable}
        self._unusable = {name: dtype for name, dtype in self._unusable.items() if name not in names}
        self._unusable |= {name: weights[name].dtype for name in weights.keys() - names}
        self._sources.append(_Source(shards, device, progress, set(names)))
        if self._pool_is_exposed or not lazy:
            self._send(names)

    def by_name(self, names: Iterable[str]) -> list[Any]:
        """Give the tensors of these names, in their order.

        Raises:
            WeightsError: No weight has one of the names, its type cannot be used, or its file has changed since `load`.
        """
        if isinstance(names, str):
            raise WeightsError(f"by_name takes a list of names: by_name([{names!r}])")
        asked = list(names)
        if unusable := next((name for name in asked if name in self._unusable), None):
            raise WeightsError(f"{unusable!r} has the dtype {self._unusable[unusable]}, of which numpy has no arrays")
        self._send(set(asked))
        tensors = self._calls.call("fleetrpc.params.by_name", asked)
        for name, tensor in zip(asked, tensors, strict=True):
            if tensor is None:
                hint = suggest(name, set(self.names()) - {name})
                raise WeightsError(f"no weight is named {name!r}{hint}", worker=self._calls.lease.worker)
        return tensors


def _pieces(shard: Shard, names: set[str]) -> list[_Piece]:
    wanted = [(offset, weight) for offset, weight in shard.weights if weight.name in names]
    if not wanted:
        return []
    with Digests() as digests:
        digest = functools.partial(digests.of, shard.path, shard.path.stat())
        if shard.md5 and digest("md5") != shard.md5:
            raise WeightsError(f"{shard.path} is refused: its MD5 is not the one in its manifest")
        return [
            _Piece(
                shard.path,
                offset,
                dataclasses.replace(weight, digest=digest("sha256", range(offset, offset + weight.size))),
            )
            for offset, weight in wanted
        ]


def _described(pieces: list[_Piece]) -> list[dict[str, Any]]:
    return [to_plain(piece.weight) for piece in pieces]


def _read(pieces: list[_Piece]) -> Iterator[Part]:
    for path, offset, weight in pieces:
        with path.open("rb", buffering=0) as file:
            file.seek(offset)
            yield from read_chunks(file, weight.size)
            if file.tell() != offset + weight.size:
                raise WeightsError(f"{path} was cut short after it was loaded")
