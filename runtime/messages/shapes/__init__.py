"""A shape says which values an annotation allows, and how they are stored. `shaping` finds an annotation's shape."""
