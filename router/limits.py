"""The API's limits. Each is far above real use; docs/api.md lists them."""

MAX_HEAD_BYTES = 32 << 10
MAX_HEADERS = 256
MAX_PIPELINED = 16
"""This many requests may wait on a connection behind the one that is being served."""
SHORT_BODY_BYTES = 32 << 10
"""Such a body is charged only when it is parsed, and may use the memory that long ones may not."""
MAX_BODY_BYTES = 16 << 20
BODY_SECONDS = 60
MAX_JSON_DEPTH = 64
MAX_JSON_BRACKETS = 500_000
MAX_OBJECT_KEYS = 50_000
MAX_LIST_ITEMS = 100_000
"""This bounds the options of `guided_choice` and of `structured_outputs.choice`."""
MAX_MESSAGES = 10_000
MAX_PROMPTS = 1024
MAX_N = 128
MAX_CHOICES = 1024
"""A request has `n` choices for each of its prompts."""
MAX_TOTAL_PROMPT_TOKENS = 2 << 20
"""A prompt counts once for each choice, and with `echo` once more for each top logprob."""
TOKENIZE_CHARACTERS = 1 << 20
"""/tokenize takes this many, however short the model's context."""
MAX_TOOLS = 1024
MAX_TOTAL_GRAMMAR_BYTES = 4 << 20
"""A grammar counts once for each choice, since each is sent with its own copy."""
MAX_WAITING_GRAMMARS = 256
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
UNREAD_TOKENS = 1024
"""A stream is ended when its client leaves this many tokens unread, plus 64 for each choice."""
