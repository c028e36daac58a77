class BuildError(RuntimeError):
    """A kernel could not be built, stored or opened."""
