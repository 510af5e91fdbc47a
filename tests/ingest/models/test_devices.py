"""What is chosen for CUDA cards, which are faked here."""

from types import SimpleNamespace

import pytest
import torch

from ingest.models import devices, resolver


@pytest.fixture
def with_cards(monkeypatch):
    def fake(*cards):
        """Each card is its compute capability's major number, and its gigabytes."""
        properties = [SimpleNamespace(major=major, total_memory=size * 1e9) for major, size in cards]
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (5, 9))
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)

    return fake


def placements(monkeypatch, workers, device):
    chosen = []
    for environment in devices.worker_environments(workers, device):
        with monkeypatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            chosen.append(devices.placement(devices.choose_device(device)))
    return chosen


def test_each_worker_gets_a_card_of_its_own(with_cards, monkeypatch):
    with_cards(*[(9, 80)] * 4)
    for device in (None, "auto", "cuda"):
        maps = [place["device_map"] for place in placements(monkeypatch, 5, device)]
        assert maps == ["cuda:0", "cuda:1", "cuda:2", "cuda:3", "cuda:0"]
    assert placements(monkeypatch, 2, "cpu") == [{"device_map": "cpu"}] * 2
    shares = [list(place["max_memory"]) for place in placements(monkeypatch, 2, "spread")]
    assert shares == [[0, 1, "cpu"], [2, 3, "cpu"]]


def test_bfloat16_is_the_default_only_where_the_card_has_it(with_cards):
    with_cards((8, 40), (7, 32))
    dtypes = [devices.default_dtype(device) for device in (None, "cuda:1", "spread", "cpu")]
    assert dtypes == ["bfloat16", "float32", "float32", "float32"]


@pytest.mark.parametrize(
    ("cards", "model"), [([], "135M"), ([(8, 16)], "135M"), ([(8, 24)], "7B"), ([(7, 32)], "135M")]
)
def test_an_empty_store_gets_the_model_that_fits(with_cards, cards, model):
    with_cards(*cards)
    assert model in resolver._default_model(None)
