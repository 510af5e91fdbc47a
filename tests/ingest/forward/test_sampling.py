import numpy as np
import torch

from ingest.forward.sampling import drawing


def test_draws_follow_the_tempered_distribution():
    logits, draw = torch.tensor([0.0, 1.0, -1.0, -torch.inf]), drawing(2.0, 0, "cpu")
    shares = np.bincount([draw(logits) for _ in range(4000)], minlength=4) / 4000
    np.testing.assert_allclose(shares, (logits / 2).softmax(0), atol=0.025)
