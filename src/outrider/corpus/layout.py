"""An index's folder: a manifest that points at one whole edition of the corpus.

An update writes the next edition beside the current one and then replaces the manifest, so a reader or
a kill finds one or the other, and never a mixture.
"""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from outrider.core.errors import OutriderError, explain
from outrider.storage import FolderFormat

INDEX_FORMAT = FolderFormat("index", 1)
EDITION_PREFIX = "edition-"


class Manifest(BaseModel):
    edition: int = 0
    """0 until the first indexing ends."""
    fingerprint: str = ""
    documents: int = 0
    passages: int = 0
    language: str = "english"
    """It decides the stemmer and the embedder."""
    last_number: int = 0
    """The highest document number ever given, so that none is given twice."""

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            return cls.model_validate(INDEX_FORMAT.read(folder))
        except ValidationError as error:
            raise OutriderError(f"{folder} is damaged ({explain(error)}): index into a new folder") from None

    def write(self, folder: Path) -> None:
        INDEX_FORMAT.write(folder, self.model_dump())


@dataclass(frozen=True)
class Edition:
    index: Path
    number: int

    @property
    def folder(self) -> Path:
        return self.index / f"{EDITION_PREFIX}{self.number}"

    @property
    def store(self) -> Path:
        return self.folder / "passages.sqlite"

    @property
    def keywords(self) -> Path:
        return self.folder / "keywords"

    @property
    def vectors(self) -> Path:
        return self.folder / "vectors.f32"

    def check_whole(self) -> None:
        for part in (self.store, self.keywords):
            if not part.exists():
                raise OutriderError(f"{part} is missing: copy the whole index, or index into a new folder")
