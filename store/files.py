"""Durable, atomic access to the files under one folder or URL."""

import contextlib
import errno
import os
import random
import shutil
import time
import uuid
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from streambank.errors import StreambankError

Location = str | os.PathLike[str]
Range = tuple[str, int, int]
SCRATCH = "_records/scratch"
# How FAT, network shares and FUSE mounts say that they lack an operation.
_UNSUPPORTED = {errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.EMLINK, errno.EXDEV}
CONFLICT_PAUSES = [0.05 * 2**i for i in range(8)]  # 13 s in all, for a rival's upload of the same key to end


class LocalFiles:
    """A folder on a local or shared disk."""

    def __init__(self, path: Location) -> None:
        self.root = Path(path).expanduser().resolve()
        self.url = str(self.root)

    def read(self, key: str) -> bytes:
        return (self.root / key).read_bytes()

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        """The bytes of each (key, start, stop); fewer, or none, where the file is short or missing."""
        return [self._read_range(*each) for each in ranges]

    def _read_range(self, key: str, start: int, stop: int) -> bytes:
        try:
            with open(f"{self.url}/{key}", "rb", buffering=0) as file:
                return os.pread(file.fileno(), stop - start, start)
        except FileNotFoundError:
            return b""

    def write(self, key: str, parts: Sequence[bytes], *, replace: bool = False, scratch: str = SCRATCH) -> bool:
        """Make a whole, synced file appear at once. False if it exists and `replace` is off."""
        target, draft = self.root / key, self.root / scratch / f".{uuid.uuid4().hex}"
        self._make_folder(draft.parent)
        self._make_folder(target.parent)
        try:
            with open(draft, "wb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            (os.replace if replace else _place_if_absent)(draft, target)
        except FileExistsError:
            return False
        except FileNotFoundError:
            if not draft.parent.is_dir() or not target.parent.is_dir():
                raise
            # Another driver finished, and swept the draft away.
            return self.write(key, parts, replace=replace, scratch=scratch)
        finally:
            draft.unlink(missing_ok=True)
        _sync_folder(target.parent)
        return True

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
            _sync_folder(folder.parent)

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)

    def names(self, folder: str = "") -> list[str]:
        """The entries directly in a folder; none if it does not exist."""
        try:
            return os.listdir(self.root / folder)
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            raise StreambankError(f"{self.url} is a file, not a folder. Choose another path.") from None

    def sizes(self) -> dict[str, int]:
        """The size of every file, by key."""
        found = {}
        for folder, _, names in os.walk(self.url):
            for name in names:
                with contextlib.suppress(FileNotFoundError):  # another writer's draft may vanish
                    found[f"{folder}/{name}"[len(self.url) + 1 :]] = os.stat(f"{folder}/{name}").st_size
        return found

    def free_bytes(self) -> float:
        usage = shutil.disk_usage(next(p for p in (self.root, *self.root.parents) if p.exists()))
        return usage.free if usage.total else float("inf")  # a mounted bucket may report no size at all

    def require_first_writer_wins(self) -> None:
        """Every disk can tell that a file is there."""


def _place_if_absent(draft: Path, target: Path) -> None:
    try:
        os.link(draft, target)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        if target.exists():  # without hard links, the look and the move are two steps: enough for one writer
            raise FileExistsError(target) from None
        os.replace(draft, target)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def _http_status(error: BaseException | None) -> int | None:
    """The status of the server's answer that led to an error of s3fs or gcsfs."""
    while error is not None:
        if isinstance(response := getattr(error, "response", None), dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if isinstance(code := getattr(error, "code", None), int):
            return code
        error = error.__cause__
    return None


_probed: set[str] = set()  # the URLs whose servers have passed `require_first_writer_wins`


class RemoteFiles:
    """A prefix in object storage, with the methods of `LocalFiles`."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.protocol, self.root = self.url.split("://", 1)

    def _call(self, method: str, *args: Any, **options: Any) -> Any:
        """One request, made again while the server answers 409: that another request on the key is under way."""
        for pause in CONFLICT_PAUSES:
            try:
                return self._call_once(method, *args, **options)
            except OSError as error:
                if _http_status(error) != HTTPStatus.CONFLICT:
                    raise
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))
        return self._call_once(method, *args, **options)

    def _call_once(self, method: str, *args: Any, **options: Any) -> Any:
        """The file system is made where it is used, so that each process uses its own credentials and none are sent."""
        import fsspec

        try:
            return getattr(fsspec.filesystem(self.protocol, use_listings_cache=False), method)(*args, **options)
        except ImportError:
            package = "s3fs" if self.protocol == "s3" else "gcsfs"
            raise StreambankError(f"{self.url} needs {package}. Run: pip install {package}") from None
        except OSError:
            raise
        except Exception as error:  # the clients have their own classes for lost connections and missing credentials
            raise OSError(f"Can't reach {self.url}: {error}") from error

    def read(self, key: str) -> bytes:
        return self._call("cat_file", f"{self.root}/{key}")

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        if not ranges:
            return []
        keys, starts, stops = map(list, zip(*ranges))
        found = self._call("cat_ranges", [f"{self.root}/{key}" for key in keys], starts, stops, on_error="return")
        for key, start, part in zip(keys, starts, found):
            failed = isinstance(part, Exception) and not isinstance(part, FileNotFoundError)
            if failed and self._call("size", f"{self.root}/{key}") > start:  # a range past the end fails too
                raise OSError(f"Can't read {self.url}/{key}: {part}") from part
        return [b"" if isinstance(part, Exception) else part for part in found]

    def write(self, key: str, parts: Sequence[bytes], *, replace: bool = False, scratch: str = SCRATCH) -> bool:
        try:
            self._call("pipe_file", f"{self.root}/{key}", b"".join(parts), mode="overwrite" if replace else "create")
        except OSError:
            if replace or not self._call("exists", f"{self.root}/{key}"):  # a lost race has no one error type
                raise
            return False
        return True

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("rm_file", f"{self.root}/{key}")

    def names(self, folder: str = "") -> list[str]:
        try:
            found = self._call("ls", f"{self.root}/{folder}", detail=False)
        except FileNotFoundError:
            return []
        # A folder made in a web console is an empty object whose name ends in a slash.
        return [name for path in found if (name := path.rsplit("/", 1)[-1])]

    def sizes(self) -> dict[str, int]:
        found = self._call("find", self.root, detail=True)
        return {name[len(self.root) + 1 :]: info["size"] for name, info in found.items()}

    def free_bytes(self) -> float:
        return float("inf")

    def require_first_writer_wins(self) -> None:
        """Refuse a server that ignores or rejects conditional puts, on which rival jobs would overwrite each other."""
        if self.url in _probed:
            return
        key = f"_records/probe-{uuid.uuid4().hex}"
        try:
            self.write(key, [b"first"])
            self.write(key, [b"second"])
            honoured = self.read(key) == b"first"
        except OSError as error:
            if _http_status(error) not in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_IMPLEMENTED):
                raise
            self.write(key, [b"first"], replace=True)  # if this fails too, the condition was not the cause
            honoured = False
        self.delete(key)
        if not honoured:
            raise StreambankError(
                f"The server of {self.url} does not honour conditional puts (If-None-Match), so jobs could overwrite "
                "each other. Upgrade it, or use another server or a shared disk."
            )
        _probed.add(self.url)


Files = LocalFiles | RemoteFiles


def files_at(location: Location) -> Files:
    text = os.fspath(location).removeprefix("file://")
    if "://" not in text:
        return LocalFiles(text)
    if not text.startswith(("s3://", "gs://")):
        raise StreambankError(f"Can't keep a store at {text}. Use a folder, or an s3:// or gs:// URL.")
    return RemoteFiles(text)
