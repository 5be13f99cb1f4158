"""What is made of several runs: benchmarks, comparisons, drills and chaos campaigns."""
