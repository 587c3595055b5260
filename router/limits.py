"""The API's limits. Each is far above real use; docs/api.md lists them."""

MAX_BODY_BYTES = 16 << 20
BODY_SECONDS = 60
MAX_JSON_DEPTH = 64
MAX_JSON_BRACKETS = 500_000
MAX_OBJECT_KEYS = 50_000
MAX_LIST_ITEMS = 100_000
"""In a list of choices."""
MAX_MESSAGES = 10_000
MAX_PROMPTS = 1024
MAX_N = 128
MAX_CHOICES = 1024
"""Prompts times `n`."""
MAX_TOTAL_PROMPT_TOKENS = 2 << 20
"""Over all choices, and with `echo` over all of their logprobs."""
TOKENIZE_CHARACTERS = 1 << 20
"""/tokenize takes at least this many, however short the model's context."""
MAX_TOOLS = 1024
MAX_TOTAL_GRAMMAR_BYTES = 4 << 20
"""Over all choices."""
MAX_WAITING_GRAMMARS = 256
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
UNREAD_TOKENS = 1024
"""A stream is ended when its client leaves this many tokens unread, and 64 more for each choice."""
