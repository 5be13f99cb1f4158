"""What follows from a topology without running it: parts, bisection, longest path, weak points."""
