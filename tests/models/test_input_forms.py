"""Input as users hold it gives what the clean form gives, through every way in."""

import pytest
import scipy.sparse
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastbdl
from fastbdl import Fit, GaussianPosterior, Particles
from tests.models.zoo import Net, mlp
from tests.pacbayes.problems import certify, learn, optimize

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randint(3, (33, 4), generator=GENERATOR).float()
Y = torch.randint(3, (33,), generator=GENERATOR)
LOSS = nn.CrossEntropyLoss()


def results(make, data):
    torch.manual_seed(0)
    q, prior = GaussianPosterior(make(), 0.3), learn(make, data, epochs=2)
    fit = fastbdl.train_svgd(data, LOSS, 2, 3, make, seed=0, progress=False)
    return (
        fit.evaluate(data),
        q.count_errors(data, 3, seed=0).tolist(),
        q.estimate_error(data, 3, seed=0, block_rows=8),
        certify(optimize(prior, data, epochs=2), prior, data),
    )


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (mlp, (X.byte(), Y.tolist())),
        (lambda: mlp().double(), (X.long().numpy(), tuple(Y.tolist()))),
        (lambda: mlp(nn.LayerNorm(6)), (X.int().tolist(), Y)),
        (lambda: nn.LazyLinear(3), (X.short(), Y)),
        (mlp, (X.to_sparse(), Y)),
        (mlp, (scipy.sparse.csr_array(X.numpy()), Y)),
    ],
    ids=["bytes", "int64", "lists", "lazy", "sparse", "scipy"],
)
def test_other_forms_equal_the_clean_one(make, data):
    if isinstance(make(), nn.LazyLinear):
        outputs = [Particles(make, 2, seed=0)(x) for x in (data[0], X)]
        assert torch.equal(*outputs)
    else:
        assert results(make, data) == results(make, (X, Y))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(3, 3), nn.Linear(4, 3)

    def forward(self, counts, ids):
        return self.layer(counts) + self.table(ids)


def test_indices_stay_whole_beside_features_that_do_not():
    p = Particles(Mixed, 2, seed=0)
    with pytest.raises(ValueError, match="input of the model"):
        p(X[:, :3].long(), Y)
    found = p.loss_and_grad(LOSS, (X.long(), Y), Y.tolist())
    torch.testing.assert_close(found, p.loss_and_grad(LOSS, (X, Y), Y), rtol=0, atol=0)


def test_sparse_data_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="give a Dataset"):
        GaussianPosterior(mlp(), 1).count_errors((scipy.sparse.csr_array((33, 2**30)), Y), 1)


def pooling(squeeze, last=lambda z: z.log_softmax(1)):
    def forward(m, x):
        return last(m.b(squeeze(m.a(x[:, None]).mean(2, keepdim=True))))

    return lambda: Net(forward, a=nn.Conv1d(1, 5, 2), b=nn.Linear(5, 3))


def test_a_squeeze_that_would_drop_a_lone_row_changes_nothing():
    careless, careful = pooling(torch.squeeze), pooling(lambda h: h.squeeze(2))
    assert results(careless, (X, Y))[1:3] == results(careful, (X, Y))[1:3]
    loader, found = DataLoader(TensorDataset(X, Y)), []
    for make in (careless, careful):
        torch.manual_seed(0)
        error = GaussianPosterior(make(), 0.3).estimate_error((X, Y), 9, seed=0).mean
        found.append((error, Fit(Particles(make, 2, seed=0)).posterior_pred(loader)))
    torch.testing.assert_close(*found)


def test_a_lone_row_trains_wherever_plain_torch_can():
    makers = (pooling(squeeze, lambda z: z) for squeeze in (torch.squeeze, lambda h: h[..., 0]))
    found = [Particles(make, 2, seed=0).loss_and_grad(LOSS, X[:1], Y[:1]) for make in makers]
    torch.testing.assert_close(*found)
    with pytest.raises(ValueError, match=r"input of the model, got \(1, 4\)"):
        Particles(pooling(torch.squeeze), 2).loss_and_grad(LOSS, X[:1], Y[:1])
