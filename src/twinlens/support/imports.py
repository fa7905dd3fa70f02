"""Code that a user names by its import path."""

import importlib
from typing import Any

from twinlens.errors import InputError, first_line


def is_import_path(name: str) -> bool:
    parts = name.split(".")
    return len(parts) > 1 and all(part.isidentifier() for part in parts)


def imported(path: str, kind: str) -> Any:
    module, _, attribute = path.rpartition(".")
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"Cannot import the {kind} {path}: {first_line(error)}. Run from the folder that "
            "holds its module, or put that on PYTHONPATH."
        ) from None
    except Exception as error:
        fault = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"Importing {module} failed with {fault}. Correct it there.") from error
    if not hasattr(found, attribute):
        raise InputError(f"{module} has no {attribute}. Name the {kind} as MODULE.CLASS.")
    return getattr(found, attribute)
