"""Durable, atomic access to the files under one folder or URL."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from streambank.errors import StreambankError

Location = str | os.PathLike[str]
Range = tuple[str, int, int]
SCRATCH = "_records/scratch"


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
            (os.replace if replace else os.link)(draft, target)
        except FileExistsError:
            return False
        except FileNotFoundError:
            if not draft.parent.is_dir() or not target.parent.is_dir():
                raise
            return self.write(
                key, parts, replace=replace, scratch=scratch
            )  # another driver finished, and swept the draft away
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
        return shutil.disk_usage(next(p for p in (self.root, *self.root.parents) if p.exists())).free


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class RemoteFiles:
    """A prefix in object storage, with the methods of `LocalFiles`."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.protocol, self.root = self.url.split("://", 1)

    def _call(self, method: str, *args: Any, **options: Any) -> Any:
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
            return [name.rsplit("/", 1)[-1] for name in self._call("ls", f"{self.root}/{folder}", detail=False)]
        except FileNotFoundError:
            return []

    def sizes(self) -> dict[str, int]:
        found = self._call("find", self.root, detail=True)
        return {name[len(self.root) + 1 :]: info["size"] for name, info in found.items()}

    def free_bytes(self) -> float:
        return float("inf")


Files = LocalFiles | RemoteFiles


def files_at(location: Location) -> Files:
    text = os.fspath(location).removeprefix("file://")
    if "://" not in text:
        return LocalFiles(text)
    if not text.startswith(("s3://", "gs://")):
        raise StreambankError(f"Can't keep a store at {text}. Use a folder, or an s3:// or gs:// URL.")
    return RemoteFiles(text)
