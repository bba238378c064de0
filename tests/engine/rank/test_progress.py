import torch

from pd_engine.models.overrides import read_model
from pd_engine.protocol.topology import Shape
from pd_engine.rank.group import Group
from pd_engine.rank.progress import Progress
from pd_engine.rank.startup import Startup
from pd_engine.settings import WorkerSettings
from tests.support.checkpoints import tiny_llama


def test_a_rank_reports_each_stage_in_order_and_its_weights_as_they_load():
    settings = WorkerSettings(role="decode", name="w", incarnation="i", model=str(tiny_llama()))
    told = []
    Startup(
        settings,
        *read_model(settings),
        Group(Shape(), 0),
        torch.device("cpu"),
        Progress(told.append),
    )
    assert list(dict.fromkeys(each.stage for each in told)) == ["Checking", "Loading", "Warming"]
    shares = [each.share for each in told if each.stage == "Loading"]
    assert len(shares) > 5 and shares == sorted(set(shares)) and (shares[0], shares[-1]) == (0, 1)
