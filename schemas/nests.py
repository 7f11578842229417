"""The shape of a row: which features sit where in its dicts, tuples and namedtuples."""

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

# The name of the one feature in a dataset whose rows are bare tensors.
BARE_NAME = "value"

Path: TypeAlias = tuple[str, ...]
# The last key of a feature that says whether an object is there, as in "user/$present".
MARKER = "$present"


@dataclass(frozen=True)
class Group:
    """A dict, tuple or namedtuple of nodes. A tuple's keys are its positions."""

    kind: Literal["dict", "tuple", "namedtuple"]
    keys: tuple[str | int, ...]
    children: tuple["Node", ...]
    type_name: str = ""
    # A hidden bool feature that is false where the whole group is missing, not just its members.
    marker: str | None = None


# A feature's name, a group, or the constant None, which tf.data allows in an element.
Node: TypeAlias = str | Group | None


def flat(names: Iterable[str]) -> Group:
    """A plain dict of the named features."""
    keys = tuple(names)
    return Group("dict", keys, keys)


def walk(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Every node with its path, parents first."""
    yield path, node
    if isinstance(node, Group):
        for key, child in zip(node.keys, node.children, strict=True):
            yield from walk(child, (*path, str(key)))


def is_under(name: str, groups: Iterable[str]) -> bool:
    """Whether a feature is one of these, or a member of one."""
    return any(f"{name}/".startswith(f"{group}/") for group in groups)


def leaves(node: Node) -> list[str]:
    """The names of the features under a node, in order, without markers."""
    return [found for _, found in walk(node) if isinstance(found, str)]


def markers(node: Node) -> list[str]:
    return [found.marker for _, found in walk(node) if isinstance(found, Group) and found.marker]


def find(root: Node, name: str) -> Node:
    """The feature called `name`, else the group at that path, else None."""
    if name in leaves(root):
        return name
    return next((node for path, node in walk(root) if path and "/".join(path) == name), None)


def pack(node: Node, values: Mapping[str, Any]) -> Any:
    """Arranges values, given by feature name, as the nest that `node` describes.

    A group comes back as None where `values` holds its marker and that is false.
    """
    if not isinstance(node, Group):
        return None if node is None else values[node]
    if node.marker is not None and not values.get(node.marker, True):
        return None
    members = [pack(child, values) for child in node.children]
    if node.kind == "dict":
        return dict(zip(node.keys, members, strict=True))
    if node.kind == "tuple":
        return tuple(members)
    return _named(node.type_name, node.keys, members)


def prune(node: Node, keep: Collection[str]) -> Node:
    """The nest with only the features in `keep`; None if there are none.

    A tuple that loses members becomes a dict by position, so that no name changes its meaning.
    """
    if not isinstance(node, Group):
        return node if node in keep else None
    if all(name in keep for name in leaves(node)):
        return node
    pruned = zip(node.keys, (prune(child, keep) for child in node.children), strict=True)
    kept = {key: child for key, child in pruned if leaves(child)}
    if not kept:
        return None
    if node.kind == "dict" or len(kept) == len(node.keys):
        return replace(node, keys=tuple(kept), children=tuple(kept.values()))
    return Group("dict", tuple(map(str, kept)), tuple(kept.values()))


def without_markers(node: Node) -> Node:
    if not isinstance(node, Group):
        return node
    return replace(node, children=tuple(map(without_markers, node.children)), marker=None)


def extend(node: Node, names: Sequence[str]) -> Node:
    """The nest with more features at its top, which makes the top a dict."""
    if not names:
        return node
    if not isinstance(node, Group):
        return flat([*leaves(node), *names])
    keys = node.keys if node.kind == "dict" else tuple(map(str, node.keys))
    return Group("dict", (*keys, *names), (*node.children, *names))


def overlaid(node: Node, top: Group) -> Node:
    """Merges the members of the dict `top` into a nest.

    Each replaces the node of the same name, or else goes at the end. A member whose name is a path
    into a group, such as `meta/score`, goes into that group.

    One that is named as a member of a group, such as `meta/score`, goes into that group.
    """
    new = dict(zip(top.keys, top.children, strict=True))

    def placed(old: Node, path: Path) -> Node:
        if (name := old if isinstance(old, str) else "/".join(path)) in new:
            return new.pop(name)
        if not isinstance(old, Group):
            return old
        members = zip(old.keys, old.children, strict=True)
        group = replace(old, children=tuple(placed(c, (*path, str(key))) for key, c in members))
        prefix = f"{name}/"
        inside = [n for n in new if path and old.kind == "dict" and str(n).startswith(prefix)]
        joining = {str(n).removeprefix(prefix): new.pop(n) for n in inside}
        return replace(
            group, keys=(*group.keys, *joining), children=(*group.children, *joining.values())
        )

    return _with_members(placed(node, ()), new)


def _with_members(root: Node, members: Mapping[Any, Node]) -> Node:
    """The nest with more members at its top, which makes the top a dict."""
    if not members:
        return root
    top = extend(root, [""])
    assert isinstance(top, Group)
    return Group("dict", (*top.keys[:-1], *members), (*top.children[:-1], *members.values()))


def names_for(paths: Sequence[Path]) -> dict[Path, str]:
    """Gives each path a unique name, by joining it with `/`.

    If two collide, the path with fewer keys keeps the name, and the other gets a suffix such as
    `~2`.
    """
    names: dict[Path, str] = {}
    taken: set[str] = set()
    for path in sorted(paths, key=len):
        name = wanted = "/".join(path) if path else BARE_NAME
        copies = 1
        while name in taken:
            copies += 1
            name = f"{wanted}~{copies}"
        taken.add(name)
        names[path] = name
    return {path: names[path] for path in paths}


def from_paths(names: Mapping[Path, str], group_markers: Mapping[Path, str]) -> Group:
    """Nested dicts that hold each named feature at its path."""
    below: dict[str, dict[Path, str]] = {}
    for path, name in names.items():
        below.setdefault(path[0], {})[path[1:]] = name
    children: list[Node] = []
    for key, members in below.items():
        marked = {path[1:]: name for path, name in group_markers.items() if path[:1] == (key,)}
        children.append(members[()] if () in members else from_paths(members, marked))
    return Group("dict", tuple(below), tuple(children), marker=group_markers.get(()))


def graft(template: Node, built: Group) -> Node:
    """Puts each member of `built` in the place that `template` gives to its key."""
    members = dict(zip(built.keys, built.children, strict=True))

    def placed(node: Node) -> Node:
        if isinstance(node, Group):
            return replace(node, children=tuple(placed(child) for child in node.children))
        return node and members[node]

    known = {*leaves(template), *markers(template)}
    root = placed(prune(template, {name for name in known if name in members}))
    return _with_members(root, {key: child for key, child in members.items() if key not in known})


def describe(value: Any, is_leaf: Callable[[Any], bool]) -> tuple[Node, dict[str, Any]]:
    """Takes a nest of Python values apart: its structure, and its leaves by feature name."""
    found: dict[Path, Any] = {}

    def members(item: Any) -> list[tuple[Any, Any]]:
        if isinstance(item, Mapping):
            return list(item.items())
        return list(zip(getattr(item, "_fields", range(len(item))), item, strict=True))

    def collect(item: Any, path: Path) -> None:
        if is_leaf(item):
            found[path] = item
        elif isinstance(item, Mapping | tuple):
            for key, member in members(item):
                collect(member, (*path, str(key)))

    def node_for(item: Any, path: Path) -> Node:
        if not isinstance(item, Mapping | tuple) or path in names:
            return names.get(path)
        keys = tuple(key for key, _ in members(item))
        children = tuple(node_for(member, (*path, str(key))) for key, member in members(item))
        if hasattr(item, "_fields"):
            return Group("namedtuple", keys, children, type(item).__name__)
        return Group("dict" if isinstance(item, Mapping) else "tuple", keys, children)

    collect(value, ())
    names = names_for(list(found))
    return node_for(value, ()), {names[path]: leaf for path, leaf in found.items()}


def to_json(node: Node) -> Any:
    if not isinstance(node, Group):
        return node
    extras = {"type_name": node.type_name, "marker": node.marker}
    return {
        "kind": node.kind,
        "members": [[k, to_json(child)] for k, child in zip(node.keys, node.children, strict=True)],
        **{key: value for key, value in extras.items() if value},
    }


def from_json(data: Any) -> Node:
    if not isinstance(data, dict):
        return None if data is None else str(data)
    keys = tuple(key for key, _ in data["members"])
    children = tuple(from_json(child) for _, child in data["members"])
    return Group(data["kind"], keys, children, data.get("type_name", ""), data.get("marker"))


@functools.cache
def _named_type(name: str, fields: tuple[str, ...]) -> Any:
    factory: Any = collections.namedtuple
    made = factory(name, fields, rename=True)
    # No module defines this class, so pickle is told how to make it again.
    made.__reduce__ = lambda self: (_named, (name, fields, list(self)))
    return made


def _named(name: str, fields: tuple[str | int, ...], members: list[Any]) -> Any:
    return _named_type(name, fields)(*members)
