"""Files that other processes may be reading."""

import tempfile
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """A reader, or a run that is killed, never finds part of a file. Of writers that race, any may win."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)
