"""The job that a conversation makes, whichever dialect brought it."""

from baton.router.chat.conversation import Conversation
from baton.router.chat.model import ServedModel
from baton.router.chat.reply_rules import ReplyRules, ToolChoice
from baton.router.dialects.fields import GenerationBody
from baton.router.grammar.constraint import Constraint
from baton.router.job import Job


def conversation_job(
    model: ServedModel,
    body: GenerationBody,
    conversation: Conversation,
    context: int,
    choice: ToolChoice,
    constraint: Constraint | None,
    max_tokens: int | None,
    logprobs: int | None,
) -> Job:
    """`context` is the model's length limit, and `constraint` is from a dialect's own parameter."""
    prompt = conversation.prompt(model, context)
    rules = ReplyRules(model, conversation, prompt, choice, body.constraint(constraint))
    return Job(
        model,
        body,
        [prompt],
        max_tokens,
        logprobs=logprobs,
        grammar=rules.grammar(),
        checks=rules.checks(),
        expected=rules.expected,
        continues_prompt=conversation.continue_final_message,
    )
