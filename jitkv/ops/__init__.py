"""The ops. Each is a typed function, which gives its schema, and a planner."""

from . import drop_ins  # noqa: F401  (registers its ops)
