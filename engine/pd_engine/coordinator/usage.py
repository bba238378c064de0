"""What each tenant has used, for the metrics and the dashboard."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily

from pd_admin.fleet import MAX_TENANTS, TenantView
from pd_engine.protocol.errors import Code
from pd_engine.protocol.tenant import ANYONE


@dataclass(slots=True)
class Usage:
    """Tokens are counted as in an answer's `usage`, and also for a request that was cut short."""

    requests: Counter[str] = field(default_factory=lambda: Counter({"ok": 0, Code.OVERLOADED: 0}))
    """By code."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_tokens: int = 0
    first_token_seconds: float = 0


class TenantMetrics:
    def __init__(self, open_requests: Mapping[str, int]) -> None:
        self.problem: str | None = None
        """What is wrong with the tenants file."""
        self._open_requests = open_requests
        self._listed: Collection[str] = ()
        self._usage: dict[str, Usage] = {}

    def of(self, tenant: str) -> Usage:
        return self._usage.get(tenant) or self._usage.setdefault(tenant, Usage())

    def changed(self, names: Collection[str], problem: str | None) -> None:
        """A tenant that was removed keeps its series until the change after, for a last scrape."""
        kept = {*names, *self._listed, *self._open_requests}
        self._usage = {name: self.of(name) for name in sorted(kept)}
        self._listed, self.problem = names, problem

    def views(self) -> list[TenantView]:
        def business(name: str) -> tuple[int, int]:
            return self._open_requests.get(name, 0), self.of(name).completion_tokens

        named = [name for name in self._listed if name != ANYONE.name or len(self._listed) > 1]
        return [
            TenantView(
                name=name,
                open_requests=self._open_requests.get(name, 0),
                requests=(usage := self.of(name)).requests.total(),
                overloaded=usage.requests[Code.OVERLOADED],
                prompt_tokens=usage.prompt_tokens,
                completion_tokens=usage.completion_tokens,
            )
            for name in heapq.nlargest(MAX_TENANTS, named, key=business)
        ]

    def collect(self) -> Iterator[Metric]:
        prefix = "pdcluster_tenant"
        requests = CounterMetricFamily(
            f"{prefix}_requests", "Requests answered.", labels=["tenant", "code"]
        )
        tokens = CounterMetricFamily(f"{prefix}_tokens", "Tokens used.", labels=["tenant", "kind"])
        still_open = GaugeMetricFamily(
            f"{prefix}_open_requests", "Requests that are waiting or running.", labels=["tenant"]
        )
        first_token = SummaryMetricFamily(
            f"{prefix}_time_to_first_token_seconds", "From arrival to token 1.", labels=["tenant"]
        )
        for name, usage in self._usage.items():
            for code, count in usage.requests.items():
                requests.add_metric([name, str(code)], count)
            for kind in ("prompt", "cached", "completion"):
                tokens.add_metric([name, kind], getattr(usage, f"{kind}_tokens"))
            still_open.add_metric([name], self._open_requests.get(name, 0))
            first_token.add_metric([name], usage.first_tokens, usage.first_token_seconds)
        yield from (requests, tokens, still_open, first_token)
        text = "1 while the last good tenants stand in for a broken file."
        yield GaugeMetricFamily("pdcluster_tenants_file_broken", text, self.problem is not None)
