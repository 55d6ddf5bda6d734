"""Files under a URL, through fsspec. Every request has a deadline, and every failure is an `OSError`."""

import contextlib
import errno
import io
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, BinaryIO, TypeVar, cast

from reknit.errors import FolderError
from reknit.masking import Masker, mask_url
from reknit.training.checkpoints.storage import Storage

T = TypeVar("T")

BLOCK_BYTES = 8 << 20
"""What one request carries, unless a file is so large that S3's limit of 10,000 blocks would not do."""
IN_FLIGHT = 16
"""A store limits the rate of each connection, so this many blocks travel at once."""
_MOST_BLOCKS = 8000
_BLOCK_REQUEST_S = 120.0
_SMALL_REQUEST_S = 20.0
_TICK_S = 0.1
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_GRPC_DRIVER = "gcsfs.extended_gcsfs"
_GRPC_REMEDY = (
    ". gcsfs first looks the bucket up over gRPC. If this network blocks gRPC, set "
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT=false, which also turns off its support for zonal and hierarchical buckets"
)
"""gcsfs gives this advice itself, but only after retries that outlast our deadline."""


class Bucket(Storage):
    is_remote = True

    def __init__(self, url: str) -> None:
        import fsspec  # Only a job with a URL pays for this import.

        super().__init__()
        self.url = url.rstrip("/")
        self.location = mask_url(self.url)
        self._mask = Masker([url])
        extra = _EXTRAS.get(url.partition("://")[0])
        options = {}
        if extra == "s3":  # Its default pool has only 10 connections.
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"max_pool_connections": 2 * IN_FLIGHT, **configured}
        try:
            self._files, root = fsspec.core.url_to_fs(url, **options)
        except ImportError as error:
            remedy = f"run `pip install 'reknit[{extra}]'`" if extra else str(error)
            raise FolderError(f"the driver for {self.location} is not installed: {remedy}") from None
        except Exception as error:
            raise FolderError(f"cannot use {self.location}: {self._mask(str(error))}") from None
        self._root = root.rstrip("/")
        self._is_s3 = hasattr(self._files, "call_s3")
        self._is_object_store = self._files.async_impl
        """The drivers of object stores are asynchronous. Others may not be safe to call from several threads."""
        self._in_flight = IN_FLIGHT if self._is_object_store else 1
        self._remedy = _GRPC_REMEDY if type(self._files).__module__ == _GRPC_DRIVER else ""
        """What may help if a request gets no answer. It is dropped once one has succeeded."""

    def sizes(self, timeout_s: float | None = None) -> dict[str, int]:
        def look() -> list[dict[str, Any]]:
            self._files.invalidate_cache(self._root)
            return list(self._files.ls(self._root, detail=True))

        try:
            entries = self._request(look, timeout_s)
        except FileNotFoundError:
            return {}
        return {entry["name"].rpartition("/")[2]: entry["size"] for entry in entries if entry["type"] == "file"}

    def open(self, name: str) -> BinaryIO:
        path = f"{self._root}/{name}"
        self._files.invalidate_cache(path)
        size = self._request(lambda: self._files.size(path))
        ranges = ({"start": start, "end": min(start + BLOCK_BYTES, size)} for start in range(0, size, BLOCK_BYTES))
        return io.BufferedReader(_Reader(self._in_order(partial(self._files.cat_file, path, **at) for at in ranges)))

    @contextlib.contextmanager
    def create(self, name: str, size: int = 0) -> Iterator[BinaryIO]:
        path = f"{self._root}/{name}"
        block_bytes = max(BLOCK_BYTES, (size // _MOST_BLOCKS + (1 << 20)) >> 20 << 20)
        is_parallel = self._is_s3 and size > block_bytes
        with self._upload_in_parallel(path) if is_parallel else self._upload_in_turn(path, block_bytes) as send:
            yield cast(BinaryIO, writer := _Writer(send, block_bytes))
            writer.send_rest()

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request(lambda: self._files.rm_file(f"{self._root}/{name}"))

    def remove_abandoned(self, name: str) -> None:
        """S3 would keep the blocks of an unfinished upload, and charge for them."""

        def abort_uploads() -> None:
            bucket, key, _ = self._files.split_path(f"{self._root}/{name}")
            for upload in self._files.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key).get("Uploads", []):
                if upload["Key"] == key:
                    self._files.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload["UploadId"])

        if self._is_s3:
            with contextlib.suppress(OSError):  # The keys may not allow it.
                self._request(abort_uploads)

    @contextlib.contextmanager
    def _upload_in_turn(self, path: str, block_bytes: int) -> Iterator[Callable[[bytes], object]]:
        def begin() -> Any:
            if not self._is_object_store:  # There, `makedirs` would create a misspelt bucket.
                self._files.makedirs(self._root, exist_ok=True)
            return self._files.open(path, "wb", block_size=block_bytes)

        file = self._request(begin)
        try:
            yield lambda block: self._request(lambda: file.write(block), _BLOCK_REQUEST_S)
            self._request(file.close, _BLOCK_REQUEST_S if file.tell() else None)
        except BaseException:
            with contextlib.suppress(AttributeError):
                file.closed = True  # Or the garbage collector would close it, which publishes the part that it has.
            with contextlib.suppress(OSError, AttributeError):
                self._request(file.discard)
            raise

    @contextlib.contextmanager
    def _upload_in_parallel(self, path: str) -> Iterator[Callable[[bytes], object]]:
        bucket, key, _ = self._files.split_path(path)
        call = partial(self._files.call_s3, Bucket=bucket, Key=key)
        call = partial(call, UploadId=self._request(partial(call, "create_multipart_upload"))["UploadId"])
        uploads: list[Future[dict[str, Any]]] = []

        def send(block: bytes) -> None:
            if len(uploads) >= self._in_flight:
                self._await_block(uploads[-self._in_flight])
            uploads.append(self._begin(partial(call, "upload_part", PartNumber=len(uploads) + 1, Body=block)))

        try:
            yield send
            parts = [{"PartNumber": at, "ETag": self._await_block(each)["ETag"]} for at, each in enumerate(uploads, 1)]
            complete = partial(call, "complete_multipart_upload", MultipartUpload={"Parts": parts})
            self._request(complete, _BLOCK_REQUEST_S)
        except BaseException:
            with contextlib.suppress(OSError):
                self._request(partial(call, "abort_multipart_upload"))
            raise

    def _in_order(self, calls: Iterable[Callable[[], T]]) -> Iterator[T]:
        """Make several of these requests for blocks at once."""
        begun = deque[Future[T]]()
        for call in calls:
            begun.append(self._begin(call))
            while len(begun) >= self._in_flight:
                yield self._await_block(begun.popleft())
        while begun:
            yield self._await_block(begun.popleft())

    def _await_block(self, outcome: Future[T]) -> T:
        try:
            return self._await(outcome, _BLOCK_REQUEST_S)
        except TimeoutError:
            self._in_flight = max(1, self._in_flight // 4)  # The link may be too slow to be shared by so many.
            raise

    def _request(self, call: Callable[[], T], timeout_s: float | None = None) -> T:
        return self._await(self._begin(call), timeout_s or _SMALL_REQUEST_S)

    def _begin(self, call: Callable[[], T]) -> Future[T]:
        """Drivers retry for minutes, or wait for ever. One that is given up on goes on in its thread."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(call())
            except Exception as error:
                outcome.set_exception(self._as_os_error(error))

        threading.Thread(target=run, name="reknit-bucket", daemon=True).start()
        return outcome

    def _await(self, outcome: Future[T], timeout_s: float) -> T:
        deadline = time.monotonic() + timeout_s
        while not wait([outcome], _TICK_S).done:
            if time.monotonic() > deadline:
                raise TimeoutError(errno.ETIMEDOUT, f"the store has not answered for {timeout_s:g} s{self._remedy}")
            self.on_progress()
        self.on_progress()
        result = outcome.result()
        self._remedy = ""
        return result

    def _as_os_error(self, error: Exception) -> OSError:
        """Each driver has errors of its own. They, and the errors that caused them, may quote the URL's secrets."""
        if not isinstance(error, OSError):
            return OSError(errno.EIO, self._mask(str(error)) or type(error).__name__)
        if self.location == self.url:
            return error
        number = errno.ENOENT if isinstance(error, FileNotFoundError) else error.errno or errno.EIO
        return OSError(number, self._mask(str(error.strerror or error)) or type(error).__name__)


class _Reader(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size] = rest[:size]
        self._rest = rest[size:]
        return size


class _Writer(io.RawIOBase):
    """Cuts what it is given into blocks of one size, as some stores demand."""

    def __init__(self, send: Callable[[bytes], object], block_bytes: int) -> None:
        self._send = send
        self._block_bytes = block_bytes
        self._block = bytearray()

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        size = len(view)
        while view:
            room = self._block_bytes - len(self._block)
            self._block += view[:room]
            view = view[room:]
            if len(self._block) == self._block_bytes:
                self.send_rest()
        return size

    def send_rest(self) -> None:
        block = bytes(self._block)
        self._block.clear()
        if block:
            self._send(block)
