"""A repository's files in memory, with no history: from a commit, a folder or an archive, into a sandbox."""

import io
import os
import stat
import subprocess
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, NamedTuple

from outrider import OutriderError, ToolError
from outrider.sandbox import Sandbox, SandboxError

PLAIN, EXECUTABLE, LINK = 0o100644, 0o100755, 0o120000
MAX_BYTES, MAX_FILES = 2**31, 200_000
# Compiled modules would give away a hidden test, or the code before a bug was planted.
_LEFT_OUT = {".git", "__pycache__", ".pytest_cache", ".tox", ".venv"}


class File(NamedTuple):
    """`mode` is git's. A link's `data` is its target."""

    data: bytes
    mode: int = PLAIN

    def text(self) -> str | None:
        try:
            return None if self.mode == LINK or b"\0" in self.data else self.data.decode()
        except UnicodeDecodeError:
            return None


Tree = Mapping[str, File]


def git(repository: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    """Run git on a repository of the user's own. It is never run here on an agent's files."""
    folder = repository / ".git" if (repository / ".git").exists() else repository
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    try:
        done = subprocess.run(
            ["git", f"--git-dir={folder}", *arguments], input=stdin, capture_output=True, env=variables
        )
    except FileNotFoundError:
        raise OutriderError("`repair` needs git: install it") from None
    if done.returncode:
        raise OutriderError(
            f"git {arguments[0]} failed in {repository}: {done.stderr.decode(errors='replace')}"
        )
    return done.stdout


def from_commit(repository: Path, commit: str) -> Tree:
    """`git archive` would not do, since a repository may tell it to leave out the tests."""
    listing = (
        entry.split(b"\t", 1) for entry in git(repository, "ls-tree", "-rz", commit).split(b"\0") if entry
    )
    blobs = [(os.fsdecode(path), about.split()) for about, path in listing if b" blob " in about]
    contents = io.BytesIO(
        git(repository, "cat-file", "--batch", stdin=b"".join(about[2] + b"\n" for _, about in blobs))
    )
    tree = {}
    for path, (mode, _, _) in blobs:
        if not (size := contents.readline().split()[-1]).isdigit():
            raise OutriderError(f"{repository} lacks the content of {path}: make a full clone")
        tree[path] = File(contents.read(int(size) + 1)[:-1], int(mode, 8))
    return _checked(tree)


def from_folder(root: Path) -> Tree:
    tree = {}
    for folder, folders, names in os.walk(root):
        folders[:] = set(folders) - _LEFT_OUT
        for path in (Path(folder, name) for name in (*folders, *names)):
            name, mode = path.relative_to(root).as_posix(), path.lstat().st_mode
            if stat.S_ISLNK(mode):
                tree[name] = File(bytes(path.readlink()), LINK)
            elif stat.S_ISREG(mode):
                tree[name] = File(path.read_bytes(), _mode(mode))
    return _checked(tree)


def from_archive(archive: IO[bytes], name: str) -> Tree:
    """Read a tar file whose files lie in one folder, as a source distribution's do."""
    tree, size, tops = {}, 0, set()
    try:
        with tarfile.open(fileobj=archive) as tar:
            for count, member in enumerate(tar):
                if (size := size + abs(member.size)) > MAX_BYTES or count > MAX_FILES:
                    raise OutriderError(f"{name} holds over {MAX_FILES:,} files or {MAX_BYTES:,} bytes")
                top, _, path = member.name.removeprefix("./").partition("/")
                if member.issym():
                    tree[path] = File(os.fsencode(member.linkname), LINK)
                elif (member.isfile() or member.islnk()) and (file := tar.extractfile(member)):
                    tree[path] = File(file.read(), _mode(member.mode))
                tops |= set() if member.isdir() else {top}
    except (tarfile.TarError, EOFError, KeyError, OSError, zlib.error):
        raise OutriderError(
            f"{name} is not a whole tar file: give a source distribution or a folder"
        ) from None
    if len(tops) != 1 or "" in tree:
        raise OutriderError(f"{name} doesn't keep its files in one folder: unpack it, and give that folder")
    return _checked(tree)


def put(tree: Tree, box: Sandbox) -> None:
    """Unpack the files in /work. That happens inside, so no path or link can touch the host."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for path, (data, mode) in tree.items():
            member = tarfile.TarInfo(path)
            member.mode = mode & 0o777
            if mode == LINK:
                member.type, member.linkname, data = tarfile.SYMTYPE, os.fsdecode(data), b""
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    try:
        box.write("/tmp/tree.tar", archive.getvalue())
    except ToolError as error:
        raise SandboxError(f"the repository doesn't fit ({error}): raise sandbox_disk_mb") from None
    prepare(box, "tar -xmf /tmp/tree.tar && rm /tmp/tree.tar")


def prepare(box: Sandbox, script: str) -> None:
    """Run a step of ours. Its failure is never the agent's."""
    result = box.run(["sh", "-c", script], timeout=600)
    if result.exit_code != 0:
        raise SandboxError(
            f"can't set up the repository: `{script}` said {result.stderr[-300:] or 'nothing'}"
        )


def _mode(mode: int) -> int:
    return EXECUTABLE if mode & stat.S_IXUSR else PLAIN


def _checked(tree: dict[str, File]) -> Tree:
    """Every file has the same time, owner and order, so none of these points at the bug."""
    unwanted = {*_LEFT_OUT, "..", ".", ""}
    return {p: tree[p] for p in sorted(tree) if unwanted.isdisjoint(p.split("/")) and not p.endswith(".pyc")}
