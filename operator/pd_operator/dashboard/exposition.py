"""Reads the few series that the charts need from a coordinator's /metrics.

prometheus-client has a complete parser, but it takes milliseconds a page, and an operator reads two
pages for each of hundreds of clusters. Series repeat from one scrape to the next, so here a line
costs one split and one cached look-up.
"""

import math
import re
from functools import lru_cache
from typing import NamedTuple


class Series(NamedTuple):
    name: str
    """The metric's name, without the `pdcluster_` prefix."""
    label: str = ""
    """The value of the metric's distinguishing label, such as a code, a role or a bucket's bound."""
    worker: str = ""


Samples = dict[Series, float]

GAUGES = frozenset({"requests_waiting", "pool_utilization_ratio"})
_WANTED = GAUGES | {
    "requests_total",
    "tokens_total",
    "handoff_bytes_total",
    "prefix_cache_hit_tokens_total",
    "queue_seconds_sum",
    "queue_seconds_count",
    "prefill_seconds_sum",
    "prefill_seconds_count",
    "inter_token_seconds_sum",
    "inter_token_seconds_bucket",
    "time_to_first_token_seconds_bucket",
    "handoff_seconds_bucket",
}
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


def parse(page: str) -> Samples:
    """Raises `ValueError` if a wanted series has no number."""
    samples: Samples = {}
    for line in page.split("\n"):
        head, _, number = line.rpartition(" ")
        name = head.partition("{")[0].removeprefix("pdcluster_")
        if name in _WANTED and math.isfinite(value := float(number)):
            # Buckets are most of the lines. Without the cluster's name, all clusters share theirs.
            shared = head.partition(',pdcluster="')[0] if name.endswith("_bucket") else head
            samples[_series(shared)] = value
    return samples


@lru_cache(maxsize=1 << 15)
def _series(head: str) -> Series:
    name, _, rest = head.partition("{")
    labels = dict(_LABEL.findall(rest))
    label = next((labels[key] for key in ("le", "code", "kind", "role") if key in labels), "")
    return Series(name.removeprefix("pdcluster_"), label, labels.get("worker", ""))
