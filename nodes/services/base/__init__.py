"""What every service builds on: transfers over the host link, windows' memory, and waits."""
