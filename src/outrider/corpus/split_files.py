"""Finding the files of a data set's splits, in a folder or on the Hugging Face hub."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from outrider.core.errors import OutriderError, explain
from outrider.core.options import is_on_hub
from outrider.corpus import json_rows
from outrider.corpus.table_rows import SUFFIXES
from outrider.process import set_library_defaults

__all__ = ["STEMS", "find_splits", "is_on_hub"]
logger = logging.getLogger(__name__)
STEMS = {"train": ("train",), "dev": ("dev", "validation", "val", "valid"), "test": ("test",)}
_ALL_STEMS = [stem for stems in STEMS.values() for stem in stems]
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(?:-[0-9a-f]+)?")
_USUAL_FOLDERS = ("", "data", "default")
_NAME = re.compile(r"hf:/(?:datasets/)?([\w.-]+/[\w.-]+)(?:@([\w.-]+))?(?:/(.+))?")

Splits = dict[str, list[str]]


def find_splits(path: Path) -> dict[str, list[Path]] | list[Path]:
    """Return the files of each split that there is, or the files of a data set that is not divided."""
    if is_on_hub(path):
        return _download(path)
    if not path.is_dir():
        if not path.exists() and not path.is_absolute() and len(path.parts) == 2 and not path.suffix:
            raise OutriderError(f"there is no {path}: for a data set on the hub, write hf://datasets/{path}")
        return [path]
    files = (file for pattern in ("*", "*/*") for file in path.glob(pattern) if file.is_file())
    if not (splits := _choose((file.relative_to(path).as_posix() for file in files), str(path))):
        raise OutriderError(f"{path} has no train.jsonl, dev.jsonl or test.jsonl: name one file instead")
    return {split: [path / name for name in names] for split, names in splits.items()}


def _choose(names: Iterable[str], where: str) -> Splits:
    """A split is `train.csv`, the shards `train-00000-of-00002.parquet`, or the files in a folder `train`."""
    subsets: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(names):
        *folders, file = name.split("/")
        suffix = next(filter(file.lower().endswith, SUFFIXES), "")
        stem = file.lower().removesuffix(suffix)
        stem = shard[1] if (shard := _SHARD.fullmatch(stem)) else stem
        if folders and folders[-1].lower() in _ALL_STEMS and suffix not in (".json", ".json.gz"):
            stem = folders.pop().lower()  # A .json there is more likely to describe the data than to hold it.
        if suffix and stem in _ALL_STEMS and not file.startswith("."):
            subsets["/".join(folders)][stem, suffix].append(name)
    usual = [folder for folder in _USUAL_FOLDERS if folder in subsets] or [*subsets]
    if not usual:
        return {}
    if usual[1:] and usual[0] not in _USUAL_FOLDERS:
        raise OutriderError(
            f"{where} has several subsets ({', '.join(usual[:20])}): name one, as {where}/{usual[0]}"
        )
    found, splits = subsets[usual[0]], {}
    for split, stems in STEMS.items():
        if key := next(((s, suffix) for s in stems for suffix in SUFFIXES if (s, suffix) in found), None):
            splits[split] = read = _whole(found[key], where)
            if rest := {name for (stem, _), each in found.items() if stem in stems for name in each} - {
                *read
            }:
                logger.warning("%s: the %s split is read from %s, not %s.", where, split, read[0], min(rest))
    return splits


def _whole(names: list[str], where: str) -> list[str]:
    """A split's own file comes before its shards or its folder, which may be what it was made from."""
    for name in names:
        if PurePosixPath(name).name.lower().partition(".")[0] in _ALL_STEMS:
            return [name]
    for name in names:
        shard = _SHARD.fullmatch(PurePosixPath(name).name.partition(".")[0])
        if shard and int(shard[3]) != len(names):
            raise OutriderError(
                f"in {where}, {name} is one of {int(shard[3])} files, and there are {len(names)}: "
                "copy it again"
            )
    return names


def _download(path: Path) -> dict[str, list[Path]] | list[Path]:
    """Fetch only data files, all from one commit. A data set's own code is never run."""
    set_library_defaults()
    from huggingface_hub import HfApi, hf_hub_download

    where = path.as_posix().replace("hf:/", "hf://", 1)
    if not (parts := _NAME.fullmatch(path.as_posix())):
        raise OutriderError(f"{where} is not a data set's name: write hf://datasets/OWNER/NAME")
    repository, revision, inner = parts.groups()
    try:
        listed = HfApi().dataset_info(repository, revision=revision, files_metadata=True, timeout=60)
        sizes = {file.rfilename: file.size or 0 for file in listed.siblings or ()}
        prefix = f"{inner}/" if inner else ""
        below = [name.removeprefix(prefix) for name in sizes if name.startswith(prefix)]
        splits = {key: [prefix + name for name in names] for key, names in _choose(below, where).items()}
        splits = splits or {"train": [inner] if inner in sizes else _only(below, prefix, where)}
        if sum(sizes[name] for names in splits.values() for name in names) > json_rows.MAX_BYTES:
            raise OutriderError(f"{where} holds over {json_rows.MAX_BYTES:,} bytes: name one of its files")
        files = {
            split: [
                Path(hf_hub_download(repository, name, repo_type="dataset", revision=listed.sha))
                for name in names
            ]
            for split, names in splits.items()
        }
    except OutriderError:
        raise
    except Exception as error:  # The hub's client, its HTTP library and Xet each raise their own kinds.
        raise OutriderError(
            f"cannot fetch {where} ({explain(error)[:200]}): check its name, and run `hf auth login` if it "
            "is private or gated. With no network, name a folder that holds a copy"
        ) from None
    return files if len(files) > 1 else next(iter(files.values()))


def _only(names: list[str], prefix: str, where: str) -> list[str]:
    tables = [name for name in names if name.endswith(SUFFIXES) and not name.startswith("dataset_info")]
    if len(tables) != 1:
        mend = f"name a file, as {where}/{tables[0]}" if tables else "it needs Parquet, CSV or JSON files"
        raise OutriderError(f"{where} has no train, validation or test split: {mend}")
    return [prefix + tables[0]]
