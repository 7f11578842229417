"""Makes a build in a folder of its own, and commits it by replacing one file."""

import contextlib
import datetime
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from shardmill.records.files import storage
from shardmill.records.files.store import FAILURES, StoreError
from shardmill.records.manifest import ListedFile, Manifest, Stored, read_build, read_current
from shardmill.records.names import (
    BUILD_MANIFEST,
    DRAFT_MARK,
    EVENTS_FOLDER,
    MANIFEST,
    PARTITIONS_FOLDER,
    SCRATCH,
)
from shardmill.schemas.errors import ShardmillError, UsageError


@dataclass(frozen=True)
class Draft:
    """A build that no reader can see yet."""

    root: str
    build: str
    created: str
    local_scratch: str | None = None

    @property
    def directory(self) -> str:
        return storage.join(self.root, self.build)

    @property
    def scratch(self) -> str:
        """Holds what the build needs only while it runs."""
        return self.local_scratch or storage.join(self.directory, SCRATCH)

    @property
    def mark(self) -> str:
        return storage.join(self.directory, DRAFT_MARK)

    def write(self, name: str, content: bytes) -> ListedFile:
        """Writes one of the build's files, whole or not at all."""
        path = storage.join(self.directory, name)
        with storage.create_whole(path, self.scratch, flushed=False) as file:
            file.write(content)
        return ListedFile(f"{self.build}/{name}", len(content), hashlib.sha256(content).hexdigest())

    def copy_in(self, folder: str, names: Iterable[str] | None = None) -> None:
        """Copies a folder's files, or the named ones, into the build.

        Each appears whole, so an attempt that runs late or dies damages no other attempt's file.
        """

        def copy(target: str) -> None:
            with (
                storage.open_read(sources[target]) as source,
                storage.create_whole(target, self.scratch, flushed=False) as file,
            ):
                shutil.copyfileobj(source, file)

        sources = {
            storage.join(self.directory, name): storage.join(folder, name)
            for name in (storage.files_under(folder) if names is None else names)
        }
        storage.for_each(copy, sources)


def new_draft(root: str) -> Draft:
    """Begins a build under `root` that no process holds, so only its age keeps `gc` from it."""
    draft = _named_draft(root)
    storage.write(draft.mark, b"")
    return draft


def _named_draft(root: str) -> Draft:
    if storage.is_file(storage.join(root, BUILD_MANIFEST)):
        raise UsageError(
            f"{storage.shown(root)} is one build of a dataset, and never changes. "
            "Write to the folder above it, or to a new one."
        )
    read_current(root)  # Refuses to go on where someone else's manifest.json would be replaced.
    now = datetime.datetime.now(datetime.UTC)
    return Draft(root, f"{now:%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}", f"{now:%Y-%m-%dT%H:%M:%SZ}")


@contextlib.contextmanager
def drafting(root: str, *, on_one_machine: bool = True) -> Iterator[Draft]:
    """A new build under `root`, which is removed again unless it is published."""
    try:
        draft = _named_draft(root)
        is_new = not storage.is_remote(root) and not storage.exists(root)
        with contextlib.ExitStack() as running:
            running.callback(_clean_up, draft, is_new)
            # This tells `gc` a running build from one that was killed.
            running.enter_context(storage.store_of(root).occupying(draft.directory))
            if storage.is_remote(root) and on_one_machine:
                temporary = tempfile.TemporaryDirectory(None, "shardmill-", None, True)
                draft = replace(draft, local_scratch=running.enter_context(temporary))
            storage.write(draft.mark, b"")
            yield draft
    except StoreError as outage:
        raise StoreError(f"{outage} Nothing was published.") from outage
    except (OSError, RuntimeError) as raised:
        # Beam passes on a worker's OSError as a RuntimeError that was raised while handling it.
        error = raised if isinstance(raised, OSError) else raised.__context__
        if not isinstance(error, OSError):
            raise
        raise explain_os_error(error, root) from error


def explain_os_error(error: OSError, folder: str) -> ShardmillError:
    """Turns an OSError into an error for the user, naming `folder` if it names no file."""
    return ShardmillError(
        f"{storage.shown(str(error.filename or folder))}: {error.strerror or error}. "
        "Nothing was published.\nCheck the path, its permissions and the free space."
    )


def publish(
    draft: Draft, manifest: Manifest, check: Callable[[Manifest | None], None] | None = None
) -> Stored:
    """Flushes the build, makes it the dataset's current one, and then removes its scratch folder.

    If this fails, it can be called again. `check` is shown the very manifest that is to be
    replaced, and may raise.
    """
    stored = _swap_manifest(draft, manifest, check)
    with contextlib.suppress(*FAILURES):  # The build stands, and `gc` removes what is left.
        _remove_scratch(draft)
    return stored


def check_not_overtaken(root: str, before: Manifest | None, now: Manifest | None) -> None:
    """Raises if another build has been published since this one started.

    `before` is the manifest that this build was made from, and `now` is the current one.
    """
    if (now and now.build) != (before and before.build):
        raise _overtaken(root)


@contextlib.contextmanager
def overtaking_explained(root: str) -> Iterator[None]:
    """Reports a failure inside the block as a concurrent write, if that is its cause.

    It is for work that reads the current build. Once another build replaces that one, `gc` may
    remove its files.
    """
    before = read_current(root)
    try:
        yield
    except (ShardmillError, OSError) as error:
        is_gone = False
        with contextlib.suppress(ShardmillError, OSError):
            if before and (now := read_current(root)) and now.build != before.build:
                is_gone = read_build(storage.join(root, before.build)) is None
        if is_gone:
            raise _overtaken(root) from error
        raise


def _overtaken(root: str) -> ShardmillError:
    return ShardmillError(
        f"{storage.shown(root)} was written to while this ran, so publishing now "
        "would lose those rows. Nothing was published; run it again."
    )


def published(draft: Draft) -> Stored | None:
    """The draft as a stored build if it has been published, even if since replaced; else None."""
    if (own := read_build(draft.directory)) is None:
        return None
    later, passed = read_current(draft.root), {own.previous}
    while later and later.build not in passed:
        if draft.build in (later.build, later.previous):
            return Stored.under(draft.root, own)
        passed.add(later.build)
        later = read_build(storage.join(draft.root, later.previous)) if later.previous else None
    return None


def may_yet_be_published(root: str, own: Manifest | None, current: Manifest | None) -> bool:
    """Whether a store may still make the unpublished build with the manifest `own` the current one.

    It may carry out a write long after the writer has given up, until another swap voids that.
    """
    is_next = own is not None and own.number > (current.number if current else 0)
    return is_next and storage.is_remote(root)


def _is_in_doubt(draft: Draft) -> bool:
    # In this order, a swap that is carried out in between is seen.
    own, current = read_build(draft.directory), read_current(draft.root)
    return may_yet_be_published(draft.root, own, current) or published(draft) is not None


def _check_not_collected(draft: Draft) -> None:
    if not storage.is_file(draft.mark) and not published(draft):
        raise ShardmillError(
            f"`gc` took {storage.shown(draft.directory)} for a dead build and removed its files, "
            "so nothing was published.\nBuild again, and give `gc` an --older-than that is longer "
            "than a build takes."
        )


def _check_conditional_writes(path: str, content: bytes) -> None:
    """Raises if a store lets a file be written again, as it is, under a version it never had."""
    if storage.store_of(path).swap(path, content, "1", ""):
        storage.remove(path)
        raise ShardmillError(
            f"{path}: this store ignores `If-Match`, so of two appends at once one would be lost. "
            "Nothing was published.\nUse a store that has conditional writes, or a file system."
        )


def _swap_manifest(
    draft: Draft, manifest: Manifest, check: Callable[[Manifest | None], None] | None
) -> Stored:
    """Saves the manifest in the draft, flushes the draft, and replaces `manifest.json`."""
    store = storage.store_of(draft.root)
    stored = Stored(manifest, draft.root, draft.directory)
    manifest = replace(manifest, files=manifest.files | _flush_and_list_files(stored))
    path = storage.join(draft.root, MANIFEST)
    with store.locked(draft.root), _outage_explained(draft):
        while True:
            # In this order, a manifest that changes in between only makes the swap fail.
            version = store.status(path).version if store.is_file(path) else None
            current = read_current(draft.root)
            if done := published(draft):  # Another attempt did it, or a swap's reply was lost.
                return done
            _check_not_collected(draft)
            if check is not None:
                check(current)
            origin = manifest.origin | {"number": current.number + 1 if current else 1}
            origin |= (
                {"last_delete": current.last_delete} if current and current.last_delete else {}
            )
            manifest = replace(manifest, previous=current.build if current else None, origin=origin)
            content = manifest.to_bytes()
            own_copy = storage.join(draft.directory, BUILD_MANIFEST)
            with storage.create_whole(own_copy, draft.scratch) as file:
                file.write(content)
            if storage.is_remote(draft.root):
                # There is no lock. But `gc` removes the mark first, and then keeps the files that
                # any manifest lists. So it either sees this one, or the mark is gone by now.
                _check_not_collected(draft)
                if manifest.origin.get("appended_to"):
                    _check_conditional_writes(own_copy, content)
            else:
                for folder in [*(each for each, _, _ in store.walk(draft.directory)), draft.root]:
                    store.flush(folder)
            if store.swap(path, content, version, storage.unique(draft.scratch, MANIFEST)):
                _flush_commit(draft.root)
                return replace(stored, manifest=manifest)


@contextlib.contextmanager
def _outage_explained(draft: Draft) -> Iterator[None]:
    """Adds to a store's failure that the build may have been published all the same.

    A store may fail, and still carry out a swap, at once or later. If the build is known to stay
    unpublished, the error is raised unchanged.
    """
    try:
        yield
    except StoreError as outage:
        may_be_published = True
        with contextlib.suppress(*FAILURES):
            may_be_published = _is_in_doubt(draft)
        if may_be_published:
            raise ShardmillError(
                f"{outage} The build may have been published, or may yet be. Run it again only "
                f"if `shardmill log` then doesn't list {draft.build}."
            ) from outage
        raise


def _flush_commit(root: str) -> None:
    try:
        storage.store_of(root).flush(root)
    except OSError as error:
        raise ShardmillError(
            f"{storage.shown(root)}: {error.strerror or error}. The new build is published, but a "
            "power cut might bring back the one before.\nCheck the disk."
        ) from error


def _flush_and_list_files(stored: Stored) -> dict[str, dict[str, Any]]:
    """Checks the shards' sizes, flushes the build's other files, and returns their entries.

    The entries are for `Manifest.files`. An append to a partitioned dataset checks only its own
    shards, so that it doesn't get slower as the dataset grows.
    """
    manifest, store = stored.manifest, storage.store_of(stored.root)
    own = _sizes_in(stored.directory)
    prefix = manifest.build if manifest.partitioning and manifest.origin.get("appended_to") else ""
    shards = {stored.path(s.path): s.bytes for s in manifest.shards if s.path.startswith(prefix)}
    sizes = own | storage.sizes(path for path in shards if path not in own)
    if cut := [path for path, size in shards.items() if sizes.get(path) != size]:
        raise ShardmillError(f"{storage.shown(cut[0])} is not whole. Run the build again.")

    def described(path: str) -> tuple[str, dict[str, Any]]:
        store.flush(path)
        name = manifest.build + path.removeprefix(stored.directory)
        return name, {"bytes": own[path], "sha256": storage.sha256(path)}

    listed = {stored.path(path) for path in manifest.own_paths() if path.startswith(manifest.build)}
    paged = tuple(f"{stored.directory}/{name}/" for name in (PARTITIONS_FOLDER, EVENTS_FOLDER))
    for path in own:
        if path.startswith(paged):  # Pages list these.
            store.flush(path)
            listed.add(path)
    return dict(storage.for_each(described, (path for path in own if path not in listed)))


def _sizes_in(directory: str) -> dict[str, int]:
    """The size of each of a build's files, sorted by path.

    The scratch folder, which may hold millions of files, isn't listed.
    """
    store = storage.store_of(directory)
    names = store.names_in(directory) if store.is_folder(directory) else []

    def sizes(path: str) -> dict[str, int]:
        below = {f"{path}/{name}": found.size for name, found in store.statuses(path).items()}
        return below or ({} if store.is_folder(path) else store.sizes([path]))

    tops = (f"{directory}/{n}" for n in names if not n.startswith("_") and n != BUILD_MANIFEST)
    return dict(sorted(item for found in storage.for_each(sizes, tops) for item in found.items()))


def _remove_scratch(draft: Draft) -> None:
    storage.remove_tree(draft.scratch)
    if draft.local_scratch:
        storage.remove(draft.mark)


def _clean_up(draft: Draft, is_new: bool) -> None:
    """Removes a draft that can't be published any more, or a published one's scratch folder.

    If the dataset's folder `is_new` and nothing was published, it is removed too.
    """
    with contextlib.suppress(ShardmillError, OSError):  # If in doubt, it is left to `gc`.
        # Once `gc` has retired a published build, later ones may still list its shards.
        if published(draft) or (not storage.is_file(draft.mark) and _sizes_in(draft.directory)):
            _remove_scratch(draft)
        elif not _is_in_doubt(draft):
            storage.remove_tree(draft.directory)
            if is_new:
                os.rmdir(draft.root)
