"""Documents into a searchable index of passages. Importing this loads no torch.

`readers` turn files into text, `indexing` cuts it into passages and writes them to a `store`, `retrieval`
searches them, and `answering` ranks and reads the results with the `encoders`. `questions` reads and writes
the files of labelled questions.
"""

from outrider.corpus.indexing.build import IndexReport, build_index
from outrider.corpus.indexing.sources import FileWarning, Skipped, check_sources
from outrider.corpus.retrieval.index import Hit, Index
from outrider.corpus.store import Document, Passage, UnknownIdError

__all__ = [
    "Document",
    "FileWarning",
    "Hit",
    "Index",
    "IndexReport",
    "Passage",
    "Skipped",
    "UnknownIdError",
    "build_index",
    "check_sources",
]
