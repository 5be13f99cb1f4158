"""A group's aggregation trees, as SHARP calls them. They follow from the wiring and its order alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

from fabriclab.model.offload import Tree, TreePosition
from fabriclab.model.settings import EngineMap


class GroupTree:
    """One engine that all members are cabled to, or a spine over their leaves."""

    def __init__(self, root: int, members: Sequence[int], leaf_of: dict[int, int] | None = None) -> None:
        self.root = root
        self._members = members
        self._leaf_of = leaf_of

    @cached_property
    def whole(self) -> Tree:
        return self.spanning(self._members)

    @cached_property
    def branches(self) -> list[list[int]]:
        """The order of additions, as the members' places in the group."""
        if self._leaf_of is None:
            return [list(range(len(self._members)))]
        leaves: dict[int, list[int]] = {}
        for place, member in enumerate(self._members):
            leaves.setdefault(self._leaf_of[member], []).append(place)
        return list(leaves.values())

    def spanning(self, members: Iterable[int]) -> Tree:
        """The part of the tree that reaches these members."""
        if self._leaf_of is None:
            return Tree(self.root, tuple(members))
        leaves: dict[int, list[int]] = {}
        for member in members:
            leaves.setdefault(self._leaf_of[member], []).append(member)
        return Tree(self.root, tuple(Tree(leaf, tuple(below)) for leaf, below in leaves.items()))

    def nearest_engine(self, member: int) -> int:
        return self.root if self._leaf_of is None else self._leaf_of[member]

    def places_of(self, member: int) -> tuple[TreePosition, TreePosition | None]:
        """The member's place at its nearest engine, and that engine's at the root unless it is the root."""
        if self._leaf_of is None:
            return TreePosition(self.root, self._members.index(member), len(self._members)), None
        leaves = [branch for branch in self.whole.children if isinstance(branch, Tree)]
        position = [leaf.engine for leaf in leaves].index(self._leaf_of[member])
        leaf = leaves[position]
        at_leaf = TreePosition(leaf.engine, leaf.children.index(member), len(leaf.children))
        at_root = TreePosition(self.root, position, len(leaves))
        return at_leaf, at_root


def trees_for(engines: EngineMap, members: Sequence[int]) -> list[GroupTree]:
    """One for each plane, or else for each spine; none if no engine can serve the group."""
    cablings = {engines.of_nic[member] for member in members}
    shared = set.intersection(*map(set, cablings))
    if shared:
        return [GroupTree(engine, members) for engine in sorted(shared)]
    trees = []
    for spine, leaves in engines.below_spine.items():
        below = set(leaves)
        # Most spines of a fat-tree miss the first or the last member, which is quick to see.
        if any(below.isdisjoint(engines.of_nic[member]) for member in (members[0], members[-1])):
            continue
        leaf_of = {member: leaf for member in members for leaf in engines.of_nic[member] if leaf in below}
        if len(leaf_of) == len(members):
            trees.append(GroupTree(spine, members, leaf_of))
    return trees


class GroupTrees:
    """A group's trees as engines come and go. All add in the order of the first in the healthy fabric."""

    def __init__(self, planned: EngineMap, members: Sequence[int]) -> None:
        self._planned = planned
        self._members = members
        self._latest: tuple[EngineMap, list[GroupTree]] | None = None

    @cached_property
    def _first(self) -> GroupTree | None:
        return next(iter(trees_for(self._planned, self._members)), None)

    @property
    def planned(self) -> bool:
        """Whether the healthy fabric has a tree for the group."""
        return self._first is not None

    @property
    def branches(self) -> list[list[int]]:
        return (self._first or GroupTree(0, self._members)).branches

    def usable(self, engines: EngineMap) -> list[GroupTree]:
        """The trees of these engines that add in the planned order, and so give the same bits."""
        if self._latest is None or self._latest[0] is not engines:
            trees = trees_for(engines, self._members) if self.planned else []
            self._latest = (engines, [tree for tree in trees if tree.branches == self.branches])
        return self._latest[1]


def engines_in(tree: Tree) -> list[int]:
    below = (engine for child in tree.children if isinstance(child, Tree) for engine in engines_in(child))
    return [tree.engine, *below]


def members_of(tree: Tree) -> list[int]:
    members = []
    for child in tree.children:
        members += members_of(child) if isinstance(child, Tree) else [child]
    return members
