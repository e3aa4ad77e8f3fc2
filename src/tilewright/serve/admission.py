"""Who a request is from, and what keeps one client from taking all of the queue, the memory or the tokenizer."""

import asyncio
import bisect
import contextlib
import functools
import hashlib
import hmac
import math
import weakref
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.requests import Request as HttpRequest

from tilewright.engine.request import Caller
from tilewright.serve.protocol import ApiError
from tilewright.serve.requests import GenerationRequest

Client = tuple[Hashable, ...]  # an API key's number, an address and, once the body is read, a user
Run = Callable[[Callable[[], Any]], Awaitable[Any]]
LANE_BYTES = (2**11, 2**15, 2**19)  # a body up to the first takes less time to read than to hand to a thread
THREADS_A_LANE = 2


def authenticate(http: HttpRequest, keys: Sequence[str]) -> Client:
    address = http.client.host if http.client else None
    if not keys:
        return 0, address
    scheme, _, given = http.headers.get("authorization", "").partition(" ")
    matches = [hmac.compare_digest(given.strip().encode(), key.encode()) for key in keys]
    if scheme.lower() != "bearer" or not any(matches):
        complaint = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
        raise ApiError(complaint, status=401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
    return matches.index(True), address


def caller_of(request: GenerationRequest, client: Client) -> Caller:
    def digest(*labels: Any) -> bytes:
        return hashlib.sha256(ascii(labels).encode()).digest()

    user = digest(request.user, request.safety_identifier)
    return Caller(client=(*client, user), scope=digest(client[0], user.hex(), request.cache_salt))


class Quota:
    """Anyone may use up `capacity`. Past it there is a reserve, for those who hold no more than a quarter as much.

    The reserve is `capacity` again for another key, half of that for another address, and a quarter for another user.
    So a client that makes up users, or addresses, cannot shut out the level above.
    """

    def __init__(self, capacity: int, refusal: str = "") -> None:
        self.capacity, self._refusal = capacity, refusal
        self._held: Counter[Client] = Counter()  # by each start of a client, down to () for all

    def take(self, client: Client, amount: int) -> bool:
        excess = self._held[()] + amount - self.capacity
        if excess > 0 and not any(
            self._held[client[: level + 1]] + amount <= math.ceil(self.capacity / 4)
            and excess <= math.ceil(self.capacity / 2**level)
            for level in range(len(client))
        ):
            return False
        self.give_back(client, -amount)
        return True

    def give_back(self, client: Client, amount: int) -> None:
        for length in range(len(client) + 1):
            self._held[client[:length]] -= amount
            if not self._held[client[:length]]:
                del self._held[client[:length]]

    @contextlib.contextmanager
    def holding(self, client: Client, amount: int) -> Iterator[None]:
        if not self.take(client, amount):
            complaint = f"{self._refusal}; try again soon"
            raise ApiError(complaint, status=429, code="queue_full", headers={"Retry-After": "1"})
        try:
            yield
        finally:
            self.give_back(client, amount)


class Lanes:
    """Threads that parse and tokenize. A body waits only for others of about its size, and clients take turns.

    Those with grammars have lanes of their own, since even a short one may be slow to compile.
    """

    def __init__(self) -> None:
        self._threads = defaultdict[int, asyncio.Semaphore](lambda: asyncio.Semaphore(THREADS_A_LANE))
        self._pool = ThreadPoolExecutor(2 * (len(LANE_BYTES) + 1) * THREADS_A_LANE)  # asyncio's may have too few
        self._turns: weakref.WeakValueDictionary[tuple[Client, int], asyncio.Lock] = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def turn(self, client: Client, size: int, *, has_grammar: bool = False) -> AsyncIterator[Run]:
        lane = 2 * bisect.bisect_left(LANE_BYTES, size) + has_grammar
        if lane == 0:
            yield _at_once
            return
        async with self._turns.setdefault((client, lane), asyncio.Lock()), self._threads[lane]:
            yield functools.partial(asyncio.get_running_loop().run_in_executor, self._pool)


async def _at_once(work: Callable[[], Any]) -> Any:
    return work()
