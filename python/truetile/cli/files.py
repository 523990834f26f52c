"""Writing a command's files, so that none replaces an input or another, and none is lost."""

import argparse
import os
import secrets
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import truetile as tt

Named = tuple[str, Path]  # a flag, and its path


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _redirected_to(path: Path) -> int | None:
    """The descriptor of the standard stream that goes to this file."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
    return None


def is_stream(path: Path) -> bool:
    """A pipe, a device or the command's own output, which is added to and never replaced."""
    return path.exists() and (not path.is_file() or _redirected_to(path) is not None)


def output_file(value: str) -> Path:
    """Checked before the run, so that its results are not lost."""
    path = Path(value)
    folder = _resolved(path).parent
    has_room = is_stream(path) or (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK))
    if path.is_dir() or not has_room or (os.path.exists(path) and not os.access(path, os.W_OK)):
        raise argparse.ArgumentTypeError(f"{value} is not a file that can be written")
    return path


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except FileNotFoundError:
        return _resolved(path)
    return status.st_dev, status.st_ino


def require_distinct(inputs: Iterable[Named], outputs: Iterable[Named]) -> None:
    """Under any names, and through hard or symbolic links."""
    taken = {_identity(path): f"{flag} reads as {path}" for flag, path in inputs}
    for flag, path in outputs:
        if path.is_char_device() or path.is_fifo():
            continue
        if use := taken.get(_identity(path)):
            raise tt.InvalidArgument(
                f"{flag} would write {path}, which {use}; a file of its own is accepted"
            )
        taken[_identity(path)] = f"{flag} writes as {path}"


def _add_to_stream(path: Path, content: bytes) -> None:
    sys.stdout.flush()
    descriptor = _redirected_to(path)
    with open(descriptor or path, "wb", closefd=descriptor is None) as stream:
        stream.write(content)


def write_files(contents: Iterable[tuple[Path, bytes]]) -> None:
    """Every file is drafted beside its place first, so a full disk leaves the old ones whole."""
    drafts: dict[Path, Path] = {}
    try:
        for path, content in contents:
            if is_stream(path):
                _add_to_stream(path, content)
                continue
            target = _resolved(path)
            draft = drafts[target] = target.with_name(f".truetile-{secrets.token_hex(8)}")
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise tt.Error(f"{path} cannot be written ({error.strerror})") from error
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
