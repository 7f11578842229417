"""Random operations on a dataset, each checked against plain Python sets.

Every command is a process of its own. Some are killed part of the way, and some race with others.
A command must then have taken effect whole or not at all, in the order that the log shows.
"""

import itertools
import json
import os
import random
import signal
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

import pytest

import shardmill
from shardmill.records.versions import history
from shardmill.records.versions import verify as verifying
from tests import forked
from tests.building import rows_of
from tests.servers import s3_server

USERS, RETAIN = 6, 4
STEPS = int(os.environ.get("SHARDMILL_MODEL_STEPS", "30"))
FIRST_SEED = int(os.environ.get("SHARDMILL_MODEL_SEED", "0"))


@dataclass(frozen=True)
class State:
    """`rows` are (day, id), and `seen` has the rows that each file had when it was taken in."""

    rows: frozenset = frozenset()
    seen: dict = field(default_factory=dict)
    expired: int = 0


def days_of(rows):
    return {day for day, _ in rows}


def appended(state, files, replaces, has_folders):
    """None if the command must refuse. Each file has one day."""
    gone = {name: rows for name, rows in state.seen.items() if name not in files}
    files = {name: rows for name, rows in files.items() if min(days_of(rows)) > state.expired}
    coming = {min(days_of(rows)) for name, rows in files.items() if name not in state.seen}
    # A folder that is about to expire isn't even looked at, unless it is to be replaced.
    kept = sorted(coming | days_of(state.rows))[-RETAIN:]
    least = kept[0] if has_folders and len(kept) == RETAIN else 0
    spared = state.seen if replaces else ()
    files = {n: rows for n, rows in files.items() if min(days_of(rows)) >= least or n in spared}
    fresh = {name: rows for name, rows in files.items() if rows != state.seen.get(name)}
    new, lacking = frozenset().union(*fresh.values()), days_of(frozenset().union(*gone.values()))
    if not replaces and (fresh.keys() & state.seen.keys() or days_of(new) & lacking):
        return None
    rows, seen = state.rows | new, state.seen | fresh
    if replaces:
        there = {row for own in files.values() for row in own}
        rebuilt = days_of(new)
        rows = {r for r in state.rows if r[0] not in rebuilt} | {
            r for r in there if r[0] in rebuilt
        }
        seen = {n: own for n, own in seen.items() if n in files or not days_of(own) & rebuilt}
    if (rows, seen) == (state.rows, state.seen):
        return state
    too_old = sorted(days_of(rows) | coming)[:-RETAIN]
    expired = max([state.expired, *too_old])
    before, after = (Counter(d for d, _ in own if d > expired) for own in (state.rows, rows))
    if any(2 * after[day] < before[day] for day in before) or 2 * after.total() < len(state.rows):
        return None
    return State(frozenset(row for row in rows if row[0] > expired), seen, expired)


def deleted(state, user):
    return replace(state, rows=frozenset(row for row in state.rows if row[1] % USERS != user))


def kill_at(count):
    """Kills the command at its n-th write to the dataset, on a disk or in a store."""
    from shardmill.records.files.local import LocalStore
    from shardmill.records.files.objects import ObjectStore

    calls = itertools.count()

    def deadly(method):
        def call(*args):
            if next(calls) == count:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*args)

        return call

    for store in (LocalStore, ObjectStore):
        for name in ("create_whole", "swap", "remove", "remove_tree"):
            setattr(store, name, deadly(getattr(store, name)))


def prepare(environment, count):
    os.environ.update(environment)
    if count is not None:
        kill_at(count)


class World:
    def __init__(self, folder, out, seed):
        self.folder, self.out, self.random = folder, out, random.Random(seed)
        self.has_folders, self.ids = seed % 2 == 0, itertools.count()
        self.files, self.today, self.states, self.tags, self.current = {}, 0, {}, {}, None
        self.happened, self.trace = Counter(), []
        spec = {
            "source": "in",
            "partition": {"by": "day", "retain": RETAIN},
            "splits": {"ratios": {"train": 0.5, "test": 0.5}, "key": "id"},
        }
        (folder / "spec.yaml").write_text(json.dumps(spec))

    def write(self, day, name=None):
        name = name or f"{'day=' * self.has_folders}{day}/{next(self.ids)}.csv"
        self.files[name] = rows = frozenset((day, next(self.ids)) for _ in range(12))
        (path := self.folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        lines = (f"{n},{n % USERS}" + f",{day}" * (not self.has_folders) for _, n in sorted(rows))
        path.write_text("\n".join(["id,user" + ",day" * (not self.has_folders), *lines]))

    def change_the_source(self):
        kind = self.random.choice(["next", "next", "next", "late", "rewrite", "rename", "lose"])
        if kind == "next" or not self.files:
            self.today += 1
            return self.write(self.today)
        name = self.random.choice(sorted(self.files, key=lambda n: min(self.files[n]))[-4:])
        (day,) = days_of(self.files[name])
        if kind == "rewrite":
            return self.write(day, name)
        if kind != "lose":
            self.write(day)
        if kind != "late" and len(self.files) > 1:
            del self.files[name]
            (self.folder / "in" / name).unlink()

    def command(self, kind):
        """Its arguments, its action in the log, and its effect on the state before it."""
        choose, builds = self.random.choice, [e.manifest.build for e in self.log()]
        if kind in ("append", "replace"):
            flags = ["--append", *["--replace"] * (kind == "replace"), "--workers", 1]
            effect = partial(
                appended, files=self.files, replaces=kind == "replace", has_folders=self.has_folders
            )
            return ["build", self.folder / "spec.yaml", "-o", self.out, *flags], effect
        if kind == "delete":
            user = self.random.randrange(USERS)
            return ["delete", self.out, "--where", f"user == {user}", "--max-loss", 1], partial(
                deleted, user=user
            )
        if kind == "rollback":
            build = choose(builds)
            return ["rollback", self.out, "--to", build], lambda state: self.states[build]
        if kind == "tag":
            return ["tag", self.out, choose("ab"), "--build", choose(builds)], None
        if kind == "untag" and self.tags:
            return ["tag", self.out, choose(sorted(self.tags)), "--remove"], None
        return ["gc", self.out, "--older-than", "0"], None

    def log(self):
        return history.log(self.out) if self.current else []

    def step(self, kinds, kills):
        for _ in range(self.random.randint(1, 2) * bool({"append", "replace"} & set(kinds))):
            self.change_the_source()
        commands = [self.command(kind) for kind in kinds]
        environment = {k: v for k, v in os.environ.items() if k.startswith("AWS_")}
        count = self.random.choice([0, 1, 2, *range(16)]) if kills else None
        setup = partial(prepare, environment, count)
        started = [forked.Started(*args, prepare=setup) for args, _ in commands]
        ended = [process.wait() for process in started]
        before = self.states.get(self.current, State())
        self.trace.append(
            f"Files: {list(self.files)}; seen: {list(before.seen)}; expired: {before.expired}"
        )
        for (args, effect), end in zip(commands, ended, strict=True):
            self.happened[args[0], end.status] += 1
            self.trace.append(f"{args[0]} {args[2:]}: {end.status} {end.err}")
            if end.status not in (0, -signal.SIGKILL):
                is_refusal = "--replace" in end.err or "`expect.max_loss`" in end.err
                is_due = effect and effect(before) is None and is_refusal
                lost = any(text in end.err for text in ("run it again", "`gc` ", "not in the log"))
                assert is_due or (len(kinds) > 1 and (lost or is_refusal)), end.err
        self.check(before, commands, ended)

    def check(self, before, commands, ended):
        """Some order of the commands that may have taken effect must explain the dataset."""
        dataset = shardmill.open(self.out)
        found, build = self.rows_in(dataset), os.path.basename(dataset.directory)
        effects = [(effect, end.status) for (_, effect), end in zip(commands, ended, strict=True)]
        done = [effect for effect, status in effects if effect and status == 0]
        killed = [effect for effect, status in effects if effect and status < 0]
        chosen = [*done, *(killed if build != self.current else ())]
        paths = [
            list(itertools.accumulate(order, lambda s, effect: s and effect(s), initial=before))
            for order in itertools.permutations(chosen)
        ]
        fitting = [path for path in paths if path[-1] and path[-1].rows == found]
        assert fitting, "\n".join(
            [*self.trace, f"Now: {sorted(Counter(d for d, _ in found).items())}"]
        )
        # Two orders may give the same rows. The log tells which came last.
        if len(fitting) > 1 and dataset._stored.manifest.action == "rollback":
            fitting = [
                p
                for p in fitting
                if p[-1] is self.states[dataset._stored.manifest.origin["restored"]]
            ]
        self.current, self.states[build] = build, fitting[0][-1]
        log = self.log()
        for entry in log:
            if entry.manifest.build not in self.states:
                rows = self.rows_in(shardmill.open(self.out, entry.manifest.build))
                self.states[entry.manifest.build] = next(
                    s for p in fitting for s in p[1:] if s.rows == rows
                )
        for (args, _), end in zip(commands, ended, strict=True):
            if args[0] == "tag" and end.status == 0:
                self.tags = {name: own for name, own in self.tags.items() if name != args[2]}
                self.tags |= {} if args[3] == "--remove" else {args[2]: args[4]}
        tags = {name: entry.manifest.build for entry in log for name in entry.tags}
        assert tags == self.tags or any(end.status < 0 for end in ended)
        self.tags = tags
        for version in {*tags.values(), self.random.choice(log).manifest.build}:
            assert self.rows_in(shardmill.open(self.out, version)) == self.states[version].rows

    def rows_in(self, dataset):
        rows = [(r["day"], r["id"]) for split in dataset.splits for r in rows_of(dataset, split)]
        assert len(rows) == len(set(rows)) == sum(dataset.splits.values())
        counts = {int(day): sum(own.values()) for day, own in dataset.partitions.items()}
        assert counts == Counter(day for day, _ in rows)
        for split, count in dataset.splits.items():
            assert dataset.statistics(split).datasets[0].num_examples == count
        assert verifying.verify(dataset._stored)[1] == []
        return frozenset(rows)


def live(folder, out, seed):
    world = World(folder, out, seed)
    world.step(["append"], kills=False)
    writers = ["append", "append", "replace", "replace", "replace", "delete", "rollback"]
    kinds, choose = [*writers, "tag", "untag", "gc"], world.random.choice
    for _ in range(STEPS):
        if (way := choose(["alone", "alone", "killed", "racing"])) == "racing":
            first = choose(["append", "replace"])
            world.step([first, choose([first, "delete", "rollback"]), choose(["gc", "tag"])], False)
        else:
            world.step([choose(kinds)], kills=way == "killed")
    statuses = {status for _, status in world.happened}
    assert statuses == {0, 1, -signal.SIGKILL}
    assert world.states[world.current].expired


@pytest.mark.slow
@pytest.mark.parametrize("seed", [FIRST_SEED, FIRST_SEED + 1])
def test_no_row_is_lost_doubled_or_revived_on_a_disk(tmp_path, seed):
    live(tmp_path, str(tmp_path / "out"), seed)


@pytest.mark.stores
def test_no_row_is_lost_doubled_or_revived_on_s3(tmp_path):
    (tmp_path / "server").mkdir()
    with s3_server(tmp_path / "server") as (_, bucket):
        live(tmp_path, f"{bucket}/out", FIRST_SEED + 2)
