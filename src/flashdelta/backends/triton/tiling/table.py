"""Tables of measured settings, as `flashdelta tune` writes them: one file for each architecture.

The user's table overrides the one shipped with the package, entry by entry, and both override the rule.
"""

import bisect
import contextlib
import functools
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

from ....spec.pool import FLOAT_DTYPES, Layout
from ....spec.problem import MAX_KEY_DIM, MAX_VALUE_DIM, RULES
from ....support.files import write_atomically
from ...device import Device
from .rule import ruled_setting
from .setting import KERNELS, Setting, Use, allowed_settings

TABLES_VARIABLE = "FLASHDELTA_TILES_DIR"
SHIPPED = Path(__file__).with_name("tables")
WORK_CLASSES = (1, 128, 512)  # the least work in each
_FORMAT, _VERSION = "flashdelta tiles", 1
_CHOICES: dict[str, Any] = {
    "rule": RULES,
    "kernel": KERNELS,
    "key_dim": range(1, MAX_KEY_DIM + 1),
    "value_dim": range(1, MAX_VALUE_DIM + 1),
    "dtype": [str(dtype).removeprefix("torch.") for dtype in FLOAT_DTYPES],
    "layout": get_args(Layout),
}

# Each use has a setting for every class of work, so that no class is cut short by one of the rule's.
Entries = Mapping[Use, tuple[Setting, ...]]


class TableError(RuntimeError):
    """A table of tiles is damaged, or is not meant for this card or this release."""


class TileTable(NamedTuple):
    card: str  # that it was measured on
    triton: str  # the release, such as "3.6", whose code was checked
    entries: Entries


_forced: dict[Use, Setting] = {}


def setting_in_force(use: Use, work: int, device: Device) -> Setting:
    return tuned_setting(use, work, device) or ruled_setting(use, work, device)


def tuned_setting(use: Use, work: int, device: Device) -> Setting | None:
    if use in _forced:
        return _forced[use]
    if device.is_gpu and not device.interpreted:
        for entries in (user_entries(device), shipped_entries(device)):
            if use in entries:
                return entries[use][bisect.bisect_right(WORK_CLASSES, max(work, 1)) - 1]
    return None


@contextlib.contextmanager
def forcing(use: Use, setting: Setting) -> Iterator[None]:
    """Programs built inside this take one setting for any work."""
    _forced[use] = setting
    try:
        yield
    finally:
        del _forced[use]


def user_path(device: Device) -> Path:
    configuration = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(os.environ.get(TABLES_VARIABLE) or Path(configuration, "flashdelta"), f"{device.arch}.json")


def user_entries(device: Device) -> Entries:
    return _entries(user_path(device), device, any_triton=False)


def shipped_entries(device: Device) -> Entries:
    """Like the rule's settings, these are covered by the tests, and serve every release of Triton."""
    return _entries(SHIPPED / f"{device.arch}.json", device, any_triton=True)


def save(path: Path, device: Device, card: str, entries: Entries) -> None:
    header = {"format": _FORMAT, "version": _VERSION, "arch": device.arch, "card": card, "triton": _triton_release()}
    lines = ",\n".join(f"    {json.dumps(_record(use, entries[use]))}" for use in sorted(entries))
    fields = "".join(f"  {json.dumps(name)}: {json.dumps(value)},\n" for name, value in header.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, f'{{\n{fields}  "entries": [\n{lines}\n  ]\n}}\n'.encode())
    _entries.cache_clear()


def load(path: Path, device: Device) -> TileTable:
    try:
        return _parse(json.loads(path.read_bytes()), device)
    except OSError as error:
        cause = f"it cannot be read ({error.strerror})"
    except (ValueError, RecursionError) as error:
        cause = f"it is damaged: not JSON ({error})"
    except TableError as error:
        cause = str(error)
    raise TableError(f"cannot use the tile table {path}: {cause}. Remove it; `flashdelta tune` writes a new one")


@functools.cache  # a process keeps the tiles that it has warmed up
def _entries(path: Path, device: Device, *, any_triton: bool) -> Entries:
    if path.parent.is_file():
        raise TableError(f"{path.parent} must be a folder of tile tables, and is a file; see {TABLES_VARIABLE}")
    if not os.path.lexists(path):
        return {}
    table = load(path, device)
    if not any_triton and table.triton != _triton_release():
        warnings.warn(
            f"flashdelta is ignoring the tile table {path}: its settings were checked with Triton {table.triton}, "
            f"and this is {_triton_release()}. Run `flashdelta tune` again",
            stacklevel=1,
        )
        return {}
    return table.entries


def _triton_release() -> str:
    import triton

    return ".".join(triton.__version__.split(".")[:2])


def _record(use: Use, settings: tuple[Setting, ...]) -> dict[str, Any]:
    return {**use._asdict(), "settings": settings}


def _parse(document: object, device: Device) -> TileTable:
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise TableError(f"it is another kind of file, whose format is not {_FORMAT!r}")
    if (version := _field(document, "version", int)) != _VERSION:
        age = "newer" if version > _VERSION else "unknown"
        raise TableError(f"it has the {age} version {version}, and this flashdelta reads version {_VERSION}")
    if (arch := _field(document, "arch", str)) != device.arch:
        raise TableError(f"it was tuned for {arch}, and this card is {device.arch}")
    entries: dict[Use, tuple[Setting, ...]] = {}
    for record in _field(document, "entries", list):
        use, settings = _parse_entry(record, device)
        if use in entries:
            raise TableError(f"it is damaged: two entries are for the same {use.rule} {use.kernel}")
        entries[use] = settings
    return TileTable(_field(document, "card", str), _field(document, "triton", str), entries)


def _parse_entry(record: object, device: Device) -> tuple[Use, tuple[Setting, ...]]:
    for name, choices in _CHOICES.items():
        if (value := _field(record, name, type(choices[0]))) not in choices:
            raise TableError(f"it is damaged: an entry has the {name} {value!r}")
    use = Use._make(_field(record, name, type(_CHOICES[name][0])) for name in Use._fields)
    triples, allowed = _field(record, "settings", list), allowed_settings(use, device)
    if len(triples) != len(WORK_CLASSES):
        raise TableError(f"it is damaged: {use.rule} {use.kernel} has {len(triples)} settings, not {len(WORK_CLASSES)}")
    for triple in triples:
        if not isinstance(triple, list) or tuple(triple) not in allowed:
            raise TableError(f"it is damaged: {use.rule} {use.kernel} cannot have {triple} on {device.arch}")
    return use, tuple(Setting._make(map(int, triple)) for triple in triples)


def _field(record: object, name: str, kind: type) -> Any:
    if not isinstance(record, dict) or type(record.get(name)) is not kind:
        raise TableError(f"it is damaged: {name!r} is missing or is not of type {kind.__name__}")
    return record[name]
