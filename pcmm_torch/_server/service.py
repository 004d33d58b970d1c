"""What all of a server's requests share."""

import threading
from collections.abc import Callable, Sequence

from .._bundle.evaluator import Evaluator
from .._bundle.protocol import Limits
from .._io.atomic import StrPath
from .engine import Engine, LocalEngine
from .log import logger
from .metrics import Metrics
from .models import Models, Source
from .queue import Queue
from .scheduler import Scheduler
from .tokens import Tokens
from .usage import Usage


class Service:
    """`engine` is given each bundle as it is loaded."""

    def __init__(
        self,
        sources: Sequence[Source],
        tokens: Tokens,
        limits: Limits,
        metrics: Metrics,
        *,
        usage_file: StrPath | None = None,
        paillier: bool = False,
        concurrency: int = 2,
        engine: Callable[[Evaluator], Engine] = LocalEngine,
    ) -> None:
        self.tokens, self.limits, self.metrics, self.paillier = tokens, limits, metrics, paillier
        self.models = Models(sources, engine, paillier=paillier)
        self.queue, self.scheduler = Queue(limits, metrics), Scheduler(concurrency)
        self.usage, self._forgetful = Usage(usage_file), usage_file is None
        self._reloading = threading.Lock()
        self._review_grants()

    def reload(self, *others: tuple[str, Callable[[], object]]) -> bool:
        """Read the tokens, `others` and the bundles again. What fails stays as it was."""
        steps = [("tokens", self.tokens.reload), *others, ("models", self.models.reload)]
        with self._reloading:
            complete = all([_attempt(*step) for step in steps])  # noqa: C419
            self._review_grants()
        self.metrics.reloads.labels("complete" if complete else "failed").inc()
        logger.info("Reloaded." if complete else "Reloaded all but what failed above.")
        return complete

    def close(self) -> None:
        self.scheduler.close()
        self.usage.close()

    def _review_grants(self) -> None:
        grants = self.tokens.grants.values()
        if self._forgetful and any(grant.quota is not None for grant in grants):
            logger.warning("Without --usage-file, a restart gives every client its quota anew.")
            self._forgetful = False
        for grant in grants:
            for name in sorted((grant.models or set()) - self.models.by_name.keys()):
                logger.warning("[%s] is granted the model %r, which is absent.", grant.client, name)


def _attempt(what: str, reload: Callable[[], object]) -> bool:
    try:
        return reload() is not False
    except Exception as error:  # whatever it is, the other steps must be tried
        logger.error("The %s stay as they were: %s", what, error)
        return False
