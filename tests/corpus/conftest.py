import pytest

from outrider.corpus import Index, build_index


@pytest.fixture
def index_files(tmp_path):
    """Add files to a folder and index it. Return the index and the report."""

    def build(files, **options):
        for name, data in files.items():
            (path := tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data.encode() if isinstance(data, str) else data)
        report = build_index([tmp_path / "docs"], tmp_path / "index", semantic=False, **options)
        return Index(tmp_path / "index"), report

    return build
