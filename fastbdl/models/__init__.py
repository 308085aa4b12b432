"""A user's `nn.Module` over flat weight vectors, and the data, seeds and files that go with it."""
