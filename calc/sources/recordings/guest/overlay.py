"""A view of the file system in which the script may write anything, and nothing real changes.

As in overlayfs, `/a/b` is written to `upper/a/b`, a file is copied up to be changed, and a removed one is hidden.
"""

import builtins
import errno
import io
import os
import shutil
import stat
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import local
from typing import Any

from .patching import Function, patch

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_INSTALLED = tuple(sysconfig.get_path(each) for each in ("stdlib", "purelib"))  # importing reads them very often
_RAM_DISK = "/dev/shm/"  # among the devices, but people keep files there
_HIDDEN = ".removed-by-dry-run"  # after its name, in the upper folder. On disk, so that child processes agree


class _Entry:
    """Stands for os.DirEntry, which can't be made."""

    def __init__(self, entry: "os.DirEntry[str]", path: Any) -> None:
        self._entry, self.path, self.name = entry, path, os.path.basename(path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self.path


class _Listing:
    def __init__(self, entries: Sequence[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        pass

    __enter__, __exit__ = __iter__, close


class Overlay:
    def __init__(self, upper: Path, writable: Sequence[str]) -> None:
        """`writable` are the folders that are left as they are, such as caches."""
        self._upper, self._writable = str(upper), tuple(os.path.join(each, "") for each in writable)
        self._thread = local()

    def for_reading(self, path: Any) -> Any:
        if isinstance(path, str) and path.startswith(_INSTALLED):
            return path
        with self._real(path) as real:
            return self._visible(real) if real and self._is_touched(real) else path

    def for_writing(self, path: Any, keep: bool = True) -> Any:
        """`keep` says whether what the file holds is needed."""
        with self._real(path, follow=True) as real:
            if not real:
                return path
            upper, visible = self._in_upper(real), self._visible(real)
            if not os.path.isdir(self._visible(os.path.dirname(real))):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
            os.makedirs(os.path.dirname(upper), exist_ok=True)
            if visible != upper and os.path.isdir(visible):
                os.mkdir(upper)
            elif visible != upper and os.path.exists(visible):
                shutil.copyfile(visible, upper) if keep else Path(upper).touch()
            return upper

    def install(self) -> None:
        real_open = open

        @patch(builtins, "open")
        @patch(io, "open")
        def open_file(original: Function, file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
            if not options.get("opener"):  # which calls os.open
                file = self.for_writing(file, "w" not in mode) if {*mode} & {*"wax+"} else self.for_reading(file)
            return original(file, mode, *rest, **options)

        @patch(os, "open")
        def open_descriptor(original: Function, path: Any, flags: int, *rest: Any, **options: Any) -> Any:
            path = self.for_writing(path, not flags & os.O_TRUNC) if flags & _WRITING else self.for_reading(path)
            return original(path, flags, *rest, **options)

        @patch(os, "stat", "lstat", "access", "readlink", "chdir", "statvfs", "listxattr", "getxattr")
        def read(original: Function, path: Any, *rest: Any, **options: Any) -> Any:
            return original(self.for_reading(path), *rest, **options)

        @patch(os, "mkdir", "mkfifo", "chmod", "chown", "utime", "truncate", "setxattr")
        def change(original: Function, path: Any, *rest: Any, **options: Any) -> Any:
            return original(self.for_writing(path), *rest, **options)

        @patch(os, "symlink")
        def link(original: Function, source: Any, path: Any, *rest: Any, **options: Any) -> Any:
            beside = os.path.join(os.path.dirname(os.path.abspath(path)), os.fsdecode(source))
            is_upper = (place := self.for_writing(path)) is not path
            return original(self.for_reading(beside) if is_upper else source, place, *rest, **options)

        @patch(os, "link")
        def hard_link(_: Function, source: Any, path: Any, **options: Any) -> None:
            shutil.copyfile(source, path)  # a write through a link would reach the real file

        patch(os, "remove", "unlink", "rmdir")(self._remove)
        patch(os, "rename", "replace")(self._rename)
        patch(os, "listdir")(lambda original, path=".": self._list(original, path, names=True))
        patch(os, "scandir")(lambda original, path=".": self._list(original, path, names=False))
        patch(os, "getcwd")(lambda original: self._from_upper(original()))
        for module in [*sys.modules.values()]:  # some, such as tokenize, have taken `open` under a name of their own
            for name, each in [*getattr(module, "__dict__", {}).items()]:
                if each is real_open and name != "open":
                    setattr(module, name, open)
        # These reach files through descriptors or the system's own copying.
        vars(shutil).update(_use_fd_functions=False, _rmtree_impl=vars(shutil)["_rmtree_unsafe"], _winapi=None)
        if accessor := getattr(Path, "_accessor", None):  # Python 3.10's pathlib has taken the originals
            names = [
                "stat",
                "listdir",
                "scandir",
                "chmod",
                "mkdir",
                "unlink",
                "link",
                "rmdir",
                "rename",
                "replace",
                "symlink",
                "readlink",
                "getcwd",
            ]
            vars(accessor).update({name: getattr(os, name) for name in names}, open=io.open)

    @contextmanager
    def _real(self, path: Any, follow: bool = False) -> Iterator[str | None]:
        """Its absolute path, or None where it is left alone. Inside, calls see the real file system."""
        if isinstance(path, int) or path is None or getattr(self._thread, "inside", False):
            yield None
            return
        self._thread.inside = True
        try:
            real = self._from_upper(os.path.abspath(os.fsdecode(path)))
            if follow:  # or a link would lead the write to a real file
                real = self._from_upper(os.path.realpath(self._visible(real)))
            is_writable = os.path.join(real, "").startswith(self._writable) and not real.startswith(_RAM_DISK)
            yield None if is_writable else real
        finally:
            self._thread.inside = False

    def _in_upper(self, real: str) -> str:
        drive, rest = os.path.splitdrive(real)
        return os.path.join(self._upper, drive.strip(":\\") or "_", rest.lstrip(os.sep)).rstrip(os.sep)

    def _from_upper(self, path: str) -> str:
        if not path.startswith(self._upper + os.sep):
            return path
        drive, _, rest = path[len(self._upper) + 1 :].partition(os.sep)
        return ("" if drive == "_" else f"{drive}:") + os.sep + rest

    def _is_touched(self, real: str) -> bool:
        """Whether it must be looked for by another path than the one that the script gave."""
        return self._visible(real) != real or os.getcwd.__wrapped__().startswith(self._upper)  # type: ignore[attr-defined]

    def _visible(self, real: str) -> str:
        """A folder that is really there stays where it is, so that libraries written in C find its files."""
        upper = self._in_upper(real)
        if self._is_hidden(real):
            return upper
        if not os.path.lexists(upper):
            resolved = self._from_upper(os.path.realpath(real)) if os.path.lexists(os.path.dirname(real)) else real
            return self._visible(resolved) if resolved != real and os.path.lexists(self._in_upper(resolved)) else real
        return real if os.path.isdir(real) else upper

    def _is_hidden(self, real: str) -> bool:
        upper = self._in_upper(real)
        while len(upper) > len(self._upper):
            if os.path.lexists(upper + _HIDDEN):
                return True
            upper = os.path.dirname(upper)
        return False

    def _list(self, original: Function, path: Any, names: bool) -> Any:
        with self._real(path) as real:
            if not real or not (os.path.isdir(upper := self._in_upper(real)) or self._is_touched(real)):
                return original(path)
            folders = [each for each in dict.fromkeys((self._visible(real), upper)) if os.path.isdir(each)] or [upper]
            lower, *_ = (listings := [{each.name: each for each in os.scandir(folder)} for folder in folders])
            hidden = {name.removesuffix(_HIDDEN) for name in listings[-1] if name.endswith(_HIDDEN)}
            found = {name: each for name, each in lower.items() if name not in hidden} | listings[-1]
        encoded: Any = os.fsencode if isinstance(path, bytes) else str
        entries = [_Entry(each, os.path.join(path, encoded(name))) for name, each in found.items()]
        entries = [each for each in entries if not os.fsdecode(each.name).endswith(_HIDDEN)]
        return [each.name for each in entries] if names else _Listing(entries)

    def _remove(self, original: Function, path: Any, **options: Any) -> None:
        if stat.S_ISDIR(os.lstat(path, **options).st_mode) and not options and os.listdir(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), os.fspath(path))
        with self._real(path) as real:
            if not real:
                original(path, **options)
            else:
                self._hide(real)

    def _hide(self, real: str) -> None:
        upper = self._in_upper(real)
        if os.path.isdir(upper) and not os.path.islink(upper):
            shutil.rmtree(upper)
        elif os.path.lexists(upper):
            os.remove(upper)
        if os.path.lexists(real):
            os.makedirs(os.path.dirname(upper), exist_ok=True)
            Path(upper + _HIDDEN).touch()

    def _rename(self, original: Function, source: Any, target: Any, **options: Any) -> None:
        with self._real(source) as old:
            is_real = old is not None and os.path.lexists(old) and not self._is_hidden(old)
        if not is_real:
            original(self.for_reading(source), self.for_writing(target, keep=False), **options)
        elif os.path.isdir(source):
            shutil.copytree(source, target, dirs_exist_ok=True)
            shutil.rmtree(source)
        else:
            shutil.copyfile(source, target)
            os.remove(source)
