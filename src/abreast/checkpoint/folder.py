"""A folder on this machine or behind a URL, with writes that are durable when they return."""

import contextlib
import os
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from abreast.errors import ConfigurationError
from abreast.utils.bounded_json import parse_json

Location = str | os.PathLike[str]
_SMALL_BYTES = 1 << 20


@dataclass(frozen=True)
class Folder:
    """On a local disk. Errors are `OSError`s."""

    path: str

    @staticmethod
    def at(location: Location) -> "Folder":
        text = os.fspath(location).removeprefix("file://")
        if "://" not in text:
            return Folder(str(Path(text).expanduser().absolute()))
        import fsspec

        try:
            system, path = fsspec.url_to_fs(text, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise ConfigurationError(f"Cannot reach {text}: {error}") from None
        return RemoteFolder(path.rstrip("/"), system)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Folder":
        return self._with(posixpath.dirname(self.path))

    @property
    def local(self) -> Path | None:
        return Path(self.path)

    def __truediv__(self, name: str) -> "Folder":
        return self._with(f"{self.path}/{name}")

    def __str__(self) -> str:
        return self.path

    def sizes(self) -> dict[str, int]:
        """Each entry's size, by name. Nothing if the folder is not there."""
        sizes = {}
        with contextlib.suppress(FileNotFoundError):
            for entry in list(os.scandir(self.path)):
                with contextlib.suppress(FileNotFoundError):
                    sizes[entry.name] = entry.stat().st_size
        return sizes

    def open(self, name: str) -> IO[bytes]:
        return open(f"{self.path}/{name}", "rb")

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def read_small_json(self, name: str) -> dict[str, Any] | None:
        """None if the file holds anything but a JSON object. A missing or empty file gives `{}`."""
        try:
            with self.open(name) as file:
                content = parse_json(file.read(_SMALL_BYTES) or b"{}")
        except FileNotFoundError:
            return {}
        except ValueError:
            return None
        return content if isinstance(content, dict) else None

    def make(self) -> None:
        if not os.path.isdir(self.path):
            self.parent.make()
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.path)
            self.parent.sync()

    def write(self, name: str, parts: Iterable[bytes | memoryview], *, exclusive: bool = False) -> None:
        with open(f"{self.path}/{name}", "xb" if exclusive else "wb") as file:
            for part in parts:
                file.write(part)
            file.flush()
            os.fsync(file.fileno())
        self.sync()

    def replace(self, name: str, parts: Iterable[bytes | memoryview]) -> None:
        """A reader finds the old content or the new, never a part."""
        unfinished = f".{name}.partial"
        try:
            self.write(unfinished, parts)
            os.replace(f"{self.path}/{unfinished}", f"{self.path}/{name}")
        finally:
            self.remove(unfinished)

    def remove(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.remove(f"{self.path}/{name}")
        self.sync()

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path)

    def _with(self, path: str) -> "Folder":
        return Folder(path)

    def sync(self) -> None:
        """Make the folder's entries durable. Syncing a file does not cover its name."""
        # Some network file systems refuse, and have nothing to do.
        with contextlib.suppress(OSError):
            handle = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(handle)
            finally:
                os.close(handle)


@dataclass(frozen=True)
class RemoteFolder(Folder):
    """A folder behind a URL, through fsspec. In an object store, a file appears atomically when it is closed."""

    system: Any = field(default=None, compare=False)

    @property
    def local(self) -> Path | None:
        return None

    def __str__(self) -> str:
        return str(self.system.unstrip_protocol(self.path))

    def sizes(self) -> dict[str, int]:
        try:
            with _as_os_errors():
                entries = self.system.ls(self.path, detail=True)
        except FileNotFoundError:
            return {}
        found = {entry["name"].rstrip("/"): entry.get("size") or 0 for entry in entries}
        return {posixpath.basename(name): size for name, size in found.items() if name != self.path}

    def open(self, name: str) -> IO[bytes]:
        with _as_os_errors():
            file: IO[bytes] = self.system.open(f"{self.path}/{name}", "rb", cache_type="none")
        return file

    def make(self) -> None:
        # Object stores have no folders, and would take this as an order to create the bucket.
        if not getattr(self.system, "async_impl", False):
            with _as_os_errors():
                self.system.makedirs(self.path, exist_ok=True)

    def write(self, name: str, parts: Iterable[bytes | memoryview], *, exclusive: bool = False) -> None:
        with _as_os_errors():
            if exclusive:
                self.system.pipe_file(f"{self.path}/{name}", b"".join(parts), mode="create")
                return
            with self.system.open(f"{self.path}/{name}", "wb") as file:
                for part in parts:
                    file.write(part)

    def replace(self, name: str, parts: Iterable[bytes | memoryview]) -> None:
        self.write(name, parts)

    def remove(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError), _as_os_errors():
                self.system.rm_file(f"{self.path}/{name}")

    def remove_if_empty(self) -> None:
        if not getattr(self.system, "async_impl", False):
            with contextlib.suppress(OSError):
                self.system.rmdir(self.path)

    def _with(self, path: str) -> Folder:
        return RemoteFolder(path, self.system)


@contextlib.contextmanager
def _as_os_errors() -> Any:
    """Clients have errors of their own for a missing login or a server that does not answer."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


def reason(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
