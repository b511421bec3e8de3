"""Atomic writing of files."""

import os
import shutil
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path


def write_file_atomically(path: Path, content: bytes) -> None:
    """Replace `path` atomically: a crash at any moment leaves the old file or the new.

    The new file has the old one's permissions.
    """
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    # Private until the permissions are copied, in case the old file is private.
    mode = 0o600 if path.exists() else 0o666
    try:
        with open(temporary, "wb", opener=partial(os.open, mode=mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, temporary)
        temporary.replace(path)
    except OSError as error:
        if error.filename:
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()
