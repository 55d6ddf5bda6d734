"""Files under a URL, through fsspec. Every request has a deadline, and every failure is an `OSError`."""

import contextlib
import errno
import io
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, BinaryIO, TypeVar, cast

from reknit.errors import FolderError
from reknit.masking import Masker, mask_url
from reknit.training.checkpoints.storage import Storage

T = TypeVar("T")

BLOCK_BYTES = 32 << 20
"""The most that one request carries. S3 takes 10,000 parts, so a file may have 312 GiB."""
_REQUEST_S = 120.0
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
        try:
            self._files, root = fsspec.core.url_to_fs(url)
        except ImportError as error:
            extra = _EXTRAS.get(url.partition("://")[0])
            remedy = f"run `pip install 'reknit[{extra}]'`" if extra else str(error)
            raise FolderError(f"the driver for {self.location} is not installed: {remedy}") from None
        except Exception as error:
            raise FolderError(f"cannot use {self.location}: {self._mask(str(error))}") from None
        self._root = root.rstrip("/")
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
        file = self._request(lambda: self._files.open(f"{self._root}/{name}", "rb", cache_type="none"))
        return io.BufferedReader(_Stream(file, self._request), BLOCK_BYTES)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        def begin() -> Any:
            if self._has_folders():
                self._files.makedirs(self._root, exist_ok=True)
            return self._files.open(f"{self._root}/{name}", "wb", block_size=BLOCK_BYTES)

        file = self._request(begin)
        stream = _Stream(file, self._request)
        try:
            yield cast(BinaryIO, stream)
            stream.send()
            self._request(file.close, _REQUEST_S if stream.has_bytes else _SMALL_REQUEST_S)
        except BaseException:
            with contextlib.suppress(AttributeError):
                file.closed = True  # Or the garbage collector would close it, which publishes the part that it has.
            with contextlib.suppress(OSError, AttributeError):
                self._request(file.discard)
            raise

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request(lambda: self._files.rm_file(f"{self._root}/{name}"))

    def remove_abandoned(self, name: str) -> None:
        """S3 would keep the parts of an unfinished upload, and charge for them."""

        def abort_uploads() -> None:
            bucket, key, _ = self._files.split_path(f"{self._root}/{name}")
            for upload in self._files.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key).get("Uploads", []):
                if upload["Key"] == key:
                    self._files.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload["UploadId"])

        if hasattr(self._files, "call_s3"):
            with contextlib.suppress(OSError):  # The keys may not allow it.
                self._request(abort_uploads)

    def _has_folders(self) -> bool:
        """The drivers of object stores are asynchronous. Their `makedirs` would create a misspelt bucket."""
        return not self._files.async_impl

    def _request(self, call: Callable[[], T], timeout_s: float | None = None) -> T:
        """Drivers retry for minutes, or wait for ever. One that is given up on goes on in its thread."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(call())
            except Exception as error:
                outcome.set_exception(self._as_os_error(error))

        timeout_s = timeout_s or _SMALL_REQUEST_S
        deadline = time.monotonic() + timeout_s
        threading.Thread(target=run, name="reknit-bucket", daemon=True).start()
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


class _Stream(io.RawIOBase):
    """A driver's file, read or written one block at a time."""

    def __init__(self, file: Any, request: Callable[[Callable[[], Any], float], Any]) -> None:
        self._file = file
        self._request = request
        self._block = bytearray()
        self.has_bytes = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), BLOCK_BYTES)
        data = self._request(lambda: self._file.read(size), _REQUEST_S)
        buffer[: len(data)] = data
        return len(data)

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        size = len(view)
        while view:
            room = BLOCK_BYTES - len(self._block)
            self._block += view[:room]
            view = view[room:]
            if len(self._block) == BLOCK_BYTES:
                self.send()
        return size

    def send(self) -> None:
        block = self._block
        self._block = bytearray()
        if block:
            self.has_bytes = True
            self._request(lambda: self._file.write(block), _REQUEST_S)
