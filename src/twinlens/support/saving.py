"""Replacing several files of a folder together, or not at all."""

import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from twinlens.errors import InputError
from twinlens.support.files import read_json, write_json

_BEGUN, _WHOLE, _OUTDATED = ".twinlens-saving", ".twinlens-saved", "outdated.json"


def require_writable(folder: Path) -> None:
    """Refuse, before the work, a folder that its results could not be written to."""
    for place in (folder, folder / "tables", folder / "figures"):
        try:
            existing = next(path for path in (place, *place.absolute().parents) if path.exists())
            if not existing.is_dir():
                raise InputError(
                    f"{place} is a file, or is inside one. Give a folder for the results."
                )
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            raise InputError(
                f"Cannot write to {place}: {error.strerror}. Use another folder."
            ) from None


@contextmanager
def replacing(folder: Path, outdated: Collection[str]) -> Iterator[Path]:
    """Gives an empty folder to write in. Once the block ends, its files take their places in
    `folder`, and those `outdated` that were not written again are removed.

    One rename decides it. Whoever opens the folder finishes a move that was killed after that.
    """
    finish_replacing(folder)
    shutil.rmtree(begun := folder / _BEGUN, ignore_errors=True)
    begun.mkdir(parents=True)
    try:
        yield begun
        write_json(begun / _OUTDATED, [name for name in outdated if not (begun / name).exists()])
        begun.rename(folder / _WHOLE)
        finish_replacing(folder)
    finally:
        shutil.rmtree(begun, ignore_errors=True)
        finish_replacing(folder)


def finish_replacing(folder: Path) -> None:
    if not (whole := folder / _WHOLE).is_dir():
        return
    for name in read_json(whole / _OUTDATED) or ():
        if (folder / name).parent in (folder, folder / "tables", folder / "figures"):
            (folder / name).unlink(missing_ok=True)
    (whole / _OUTDATED).unlink(missing_ok=True)
    for path in [path for path in whole.rglob("*") if path.is_file()]:
        (place := folder / path.relative_to(whole)).parent.mkdir(exist_ok=True)
        shutil.move(path, place)
    shutil.rmtree(whole)
