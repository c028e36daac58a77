"""The ops: for each a schema, its checks and its plan."""
