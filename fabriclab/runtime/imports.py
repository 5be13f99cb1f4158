"""Where run folders still look for `write_helpers`."""

from fabriclab.nodes.program.helper_files import write_helpers

__all__ = ["write_helpers"]
