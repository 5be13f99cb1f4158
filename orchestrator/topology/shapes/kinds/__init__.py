"""One module for each kind of shape. A new module here is found by itself."""
