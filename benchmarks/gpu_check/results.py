"""The file of results: a JSON list with a record for each case, whole at every moment."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Record = dict[str, Any]

PASSED, SKIPPED, FAILED, HUNG, NOT_RUN = "passed", "skipped", "failed", "hung", "not run"
FINE = PASSED, SKIPPED
TIME_IS_UP = "the stage's time was up"


class Results:
    """Appends to what earlier runs left in `file`. Each record also gets the `shared` fields."""

    def __init__(self, file: Path, shared: Mapping[str, Any]) -> None:
        self.file, self.shared = file, shared
        file.parent.mkdir(parents=True, exist_ok=True)
        self._earlier = len(self._read())

    @property
    def records(self) -> list[Record]:
        """Those of this run."""
        return self._read()[self._earlier :]

    def append(self, record: Record) -> None:
        write_json(self.file, [*self._read(), {**self.shared, **record}])

    def _read(self) -> list[Record]:
        try:
            records = json.loads(self.file.read_bytes()) if self.file.exists() else []
        except ValueError:
            records = None
        if not isinstance(records, list):
            raise ValueError(
                f"{self.file} is not a list of results. Move it, or choose another --out."
            )
        return records


def write_json(file: Path, value: Any) -> None:
    """Atomically, since the process may be killed at any time."""
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps(value, indent=1), "utf-8")
    draft.replace(file)


def has_passed(records: Sequence[Record]) -> bool:
    statuses = {record["status"] for record in records}
    return PASSED in statuses and statuses.issubset(FINE)
