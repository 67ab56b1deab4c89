"""The background half of a save: every rank writes its files, and the main rank commits them.

Ranks report through the framework's store, since a collective here could cross the training's.
"""

import json
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from distops.backends.protocol import Backend
from distops.checkpoint import manifest as manifests
from distops.checkpoint.catalog import UNFINISHED, Catalog, expendable
from distops.checkpoint.staging import StagedFile
from distops.core.logs import get_logger

_RECEIPT_TIMEOUT_S = 3600.0
_AFTER_TIMEOUT_S = 5.0  # A checkpoint matters more than what it waits for.
_log = get_logger("distops")


class Order(NamedTuple):
    opened: tuple[str, int] | None  # The folder and its sequence number, if they are known.
    token: str
    files: Sequence[StagedFile]
    own_trees: dict[str, Any]
    manifest: dict[str, Any]  # All that is known before the files are written.
    keep: int | None
    after: threading.Event | None


class Commit(threading.Thread):
    def __init__(
        self,
        backend: Backend,
        catalog: Catalog,
        order: Order,
        on_done: Callable[[int, str], None] | None,
    ) -> None:
        super().__init__(name="distops-save", daemon=True)
        self._backend, self._catalog, self.order, self._on_done = backend, catalog, order, on_done
        self._storage, self.step = catalog.storage, order.manifest["step"]
        self._folder, self._sequence = order.opened or ("", 0)
        self.error: str | None = None

    def run(self) -> None:
        try:
            if not (self._folder or self._open_folder()):
                return
            receipt = self._write_files()
            if self._backend.rank == 0:
                self._commit(receipt)
            else:
                self._send(f"{self._backend.rank}/receipt", receipt)
        except Exception as error:
            self._fail(error)

    def finish(self, timeout_s: float | None = None) -> None:
        """The probe knows this wait by its name, and does not take it for a hang."""
        self.join(timeout_s)

    def _fail(self, error: Exception) -> None:
        self.error = self.error or f"rank {self._backend.rank}: {_describe(error)}"
        _log.error("saving step %d failed: %s", self.step, _describe(error))

    def _open_folder(self) -> bool:
        """False where the main rank has failed to."""
        if self._backend.rank:
            self._folder = self._receive(f"{self._backend.rank}/folder")
            return bool(self._folder)
        try:
            self._folder, self._sequence = self._catalog.begin(self.step, self.order.token)
        finally:
            for rank in range(1, self._backend.size):
                self._send(f"{rank}/folder", self._folder)
        return True

    def _write_files(self) -> dict[str, Any] | None:
        try:
            files = [self._write_file(index, file) for index, file in enumerate(self.order.files)]
        except Exception as error:
            self._fail(error)
            return None
        return {"files": files, "per_rank": self.order.own_trees}

    def _write_file(self, index: int, file: StagedFile) -> dict[str, Any]:
        name = f"rank-{self._backend.rank:05d}-{index}.safetensors"
        # The checksums are computed while the disk is busy. An executor would refuse at exit.
        entry: Future[dict[str, Any]] = Future()

        def describe() -> None:
            try:
                entry.set_result(file.describe(name))
            except Exception as error:
                entry.set_exception(error)

        try:
            threading.Thread(target=describe, daemon=True).start()
        except RuntimeError:  # From Python 3.12, no thread starts once the script has ended.
            describe()
        try:
            self._storage.write_pages(f"{self._folder}/{name}", file.memory, file.size)
        finally:
            entry.exception()  # Until then the buffer is in use.
        return entry.result()

    def _commit(self, own_receipt: dict[str, Any] | None) -> None:
        folder = self._folder
        receipts = [
            own_receipt,
            *(self._receive(f"{n}/receipt") for n in range(1, self._backend.size)),
        ]
        if None in receipts:
            self._catalog.remove(folder)  # The room may be needed.
            return
        if self.order.after is not None:
            self.order.after.wait(_AFTER_TIMEOUT_S)
        manifest = _assemble({"sequence": self._sequence, **self.order.manifest}, receipts)
        self._storage.write(f"{folder}/{manifests.NAME}", manifests.dump(manifest))
        self._catalog.note_saved(folder, manifest)
        try:
            if self._on_done:
                self._on_done(self.step, folder)
            self._storage.remove(f"{folder}/{UNFINISHED}{self.order.token}")
            if self.order.keep is not None:
                for entry in expendable(self._catalog.entries(), self.order.keep, manifest["best"]):
                    self._catalog.remove(entry.folder)
        except OSError as error:
            _log.warning("%s is saved, but tidying up failed: %s", folder, _describe(error))

    def _send(self, name: str, content: Any) -> None:
        data = zlib.compress(json.dumps(content).encode(), 1)
        self._backend.post(f"save/{self.order.token}/{name}", data)

    def _receive(self, name: str) -> Any:
        started = time.monotonic()
        while (data := self._backend.collect(f"save/{self.order.token}/{name}")) is None:
            if (waited_s := time.monotonic() - started) > _RECEIPT_TIMEOUT_S:
                raise TimeoutError(f"the message {name!r} has not come after an hour")
            time.sleep(min(0.001 + waited_s / 50, 0.1))
        return json.loads(zlib.decompress(data))


def _assemble(head: dict[str, Any], receipts: list[Any]) -> dict[str, Any]:
    arrays = {
        key: entry if "same_as" in entry else {**entry, "chunks": []}
        for key, entry in head["arrays"].items()
    }
    files: list[dict[str, Any]] = []
    per_rank: dict[str, dict[int, Any]] = {}
    for rank, receipt in enumerate(receipts):
        for file in receipt["files"]:
            for key, chunk in file.pop("chunks").items():
                chunk["file"] = len(files)
                arrays[key]["chunks"].append(chunk)
            files.append(file)
        for key, tree in receipt["per_rank"].items():
            per_rank.setdefault(key, {})[rank] = tree
    return {**head, "per_rank": per_rank, "files": files, "arrays": arrays}


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
