"""Stopping a request's handler when its client hangs up, so that its queued work is dropped."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.router.errors import CLIENT_LEFT


async def run_until_hang_up(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Run `app`, and cancel it if the client leaves between the body's end and the reply's.

    Before the body's end, whoever reads the body finds out.
    """
    deadline = asyncio.timeout(None)
    watcher: asyncio.Task[Message] | None = None
    is_answered = False

    async def watch() -> Message:
        # Only a disconnect can follow the body. The server also gives one when the reply is over.
        message = await receive()
        if not is_answered:
            deadline.reschedule(0)
        return message

    async def receive_and_watch() -> Message:
        nonlocal watcher
        if watcher is not None:
            return await asyncio.shield(watcher)
        message = await receive()
        if message["type"] == "http.request" and not message.get("more_body"):
            watcher = asyncio.create_task(watch())
        return message

    async def send_and_note(message: Message) -> None:
        nonlocal is_answered
        is_answered = message["type"] == "http.response.body" and not message.get("more_body")
        await send(message)

    try:
        async with deadline:
            await app(scope, receive_and_watch, send_and_note)
    except TimeoutError:
        if not deadline.expired():
            raise
        record = scope["record"]
        record.failure = record.failure or CLIENT_LEFT
    finally:
        if watcher is not None:
            watcher.cancel()
