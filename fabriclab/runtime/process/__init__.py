"""The processes that host devices: the launcher that forks workers, and agents on other machines."""
