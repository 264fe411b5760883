"""Memory that requests share."""

import asyncio


class Budget:
    """A claim that is larger than the whole budget is met when it is the only one."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._freed = asyncio.Event()

    def has_room(self, size: int) -> bool:
        return not self.used or self.used + size <= self.limit

    async def take(self, size: int) -> None:
        while not self.has_room(size):
            await self.until_freed()
        self.used += size

    async def until_freed(self) -> None:
        self._freed.clear()
        await self._freed.wait()

    def free(self, size: int) -> None:
        self.used -= size
        self._freed.set()
