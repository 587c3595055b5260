import asyncio

import pytest

from baton.router.errors import ApiError
from baton.router.grammar.door import GrammarDoor
from baton.router.tenants.tenant import Tenant
from tests.support.grammars import BACKTRACKS, door_loop


def test_replies_that_take_forever_hold_up_no_other_schemas():
    door = GrammarDoor()

    async def race():
        slow = [asyncio.create_task(door.validate(*BACKTRACKS, Tenant())) for _ in range(3)]
        await asyncio.sleep(0)
        assert await door.validate({}, "{}", Tenant()) == ""
        assert not any(task.done() for task in slow)
        for task in slow[1:]:
            task.cancel()
        await slow[0]

    with door_loop() as run, pytest.raises(ApiError, match="takes more than 3 s"):
        run(race())
