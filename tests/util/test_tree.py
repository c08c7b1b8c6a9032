import collections

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from voxfeed.util.tree import is_container, leaves, replaced

Pair = collections.namedtuple("Pair", "a b")
TREE = {"x": [1, (2, Pair(3, [4]))], "y": collections.OrderedDict(z=5), "w": collections.defaultdict(list, v=[6])}


def test_the_walk_agrees_with_torchs():
    assert list(leaves(TREE)) == tree_leaves(TREE)
    assert repr(replaced(TREE, str)) == repr(tree_map(str, TREE))


@pytest.mark.parametrize("copies", [True, False])
def test_untouched_containers_are_copied_or_kept(copies):
    result = replaced(TREE, lambda n: n * 10 if n == 5 else n, copies=copies)
    assert (result["x"] is not TREE["x"], result["y"]["z"], TREE["y"]["z"]) == (copies, 50, 5)


def test_subclasses_keep_their_type_and_values():
    tree = [collections.Counter(a=2), torch.Size([3]), type("Names", (list,), {})([4])]
    result = replaced(tree, lambda n: n + 1)
    assert result == [{"a": 3}, (4,), [5]]
    assert list(map(type, result)) == list(map(type, tree))


def test_other_mappings_are_entered_only_when_asked():
    tree = [collections.UserDict(a=1), "text"]
    assert list(leaves(tree)) == tree
    assert list(leaves(tree, is_container)) == [1, "text"]
