import pytest

from outrider.corpus import build_index
from outrider.envs.search.sample import write_sample


@pytest.fixture(scope="session")
def contracts(tmp_path_factory):
    """An index of fictional contracts, one of which has a near-copy named `twin.txt`."""
    folder = tmp_path_factory.mktemp("contracts")
    documents, _ = write_sample(folder)
    first = min(documents.glob("*.txt"))
    (documents / "twin.txt").write_text(first.read_text() + "\n\nThis copy was sent by post.\n")
    build_index([documents], folder / "index", semantic=False)
    return folder / "index", first.name
