"""POST /v1/responses, stateless.

A request is a `body`, whose `input_items` become a `history` of messages and whose `tools` become
a `toolbox` of plain functions. The `dialect` writes the reply as `output_items`.
"""

from baton.router.dialects.responses.body import STATELESS, ResponsesBody
from baton.router.dialects.responses.dialect import Responses

__all__ = ["STATELESS", "Responses", "ResponsesBody"]
