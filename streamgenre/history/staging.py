"""Where `import --replace` keeps its results until it commits them."""

import shutil
from pathlib import Path

from streamgenre.excerpts.names import hash_source


def get_staging_directory(state_dir: Path, source: str) -> Path:
    """Return the directory of the labelled batches of `source`."""
    return state_dir / f"replace-{hash_source(source)}"


def delete_staged_batches(state_dir: Path, source: str) -> None:
    shutil.rmtree(get_staging_directory(state_dir, source), ignore_errors=True)


def get_staging_source(source: str) -> str:
    """Return the name under which the new excerpts of `source` are stored. No real source's name has a slash."""
    return f"{source}/replace"
