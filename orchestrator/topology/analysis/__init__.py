"""What follows from a topology without running it: parts, bisection, weak points and advice."""
