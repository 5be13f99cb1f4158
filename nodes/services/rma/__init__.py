"""Remote memory access: puts, gets, atomics, loads and stores, at the initiator and at the target."""
