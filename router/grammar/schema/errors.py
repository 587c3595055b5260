"""Why a schema has no grammar."""

TOO_LARGE = "it is too large"
TOO_DEEP = "it is too deeply nested"


class SchemaError(Exception):
    """The schema is invalid, or beyond a limit. The message is for whoever wrote the schema."""
