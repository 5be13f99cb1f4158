"""A cluster that stays up: it keeps its workers and live faults, and runs one job after another.

`daemon` brings it up. `cluster` is its main thread, which alone touches the workers. `control_server` answers
clients on a second thread, and `client` is their end of that socket. `state_dir` is its folder on disk.

Clients build and check a job themselves, and send it as typed data, so a cluster opens no path that a client
names. `authorization` says what each key may ask, and `disclosure` what it may see.
"""
