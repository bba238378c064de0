"""Log-probabilities of given tokens, with the likeliest beside them."""

from collections.abc import Sequence

from torch import Tensor

from pd_engine.kernels.streams import download
from pd_engine.protocol.sampling import Logprobs


class Scores:
    """Computed on the device, and read once the step has ended there."""

    def __init__(self, logprobs: Tensor, tokens: Tensor, tops: Sequence[int]) -> None:
        """Row `i` scores `tokens[i]`, and lists its `tops[i]` likeliest."""
        values, ids = logprobs.topk(max(tops))
        self._tops = tops
        self._columns = [
            download(t) for t in (logprobs.gather(1, tokens[:, None])[:, 0], ids, values)
        ]

    def read(self) -> list[Logprobs]:
        rows = zip(self._tops, *(column.tolist() for column in self._columns), strict=True)
        return [
            Logprobs(chosen, list(zip(ids[:top], values[:top], strict=True)))
            for top, chosen, ids, values in rows
        ]
