"""One module for each kind of fault. A new module here is found by itself."""
