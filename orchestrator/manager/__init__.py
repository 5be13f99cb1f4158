"""The fabric manager. It lives in the orchestrator, but hears and acts in virtual time."""
