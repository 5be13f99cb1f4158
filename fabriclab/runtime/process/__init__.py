"""The processes that run devices: the launcher that forks workers, and agents on other machines."""
