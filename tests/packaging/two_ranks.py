"""Run by torchrun: a model of all five packages must get the gradients of one process under DDP."""

import copy

import torch
from torch import distributed, nn

from nearops import local_attention, local_relation, points, psa, rnn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = local_attention.LocalAttention(3, 8, 3, 3)
        self.relation = local_relation.LocalRelation(8, 3, channels_per_group=4)
        self.masks = nn.Conv2d(8, 9, 1)
        self.table = nn.Parameter(torch.randn(4, 2, 4, 3))
        self.lstm = rnn.LSTM(8, 8)
        self.register_buffer("xyz", torch.rand(20, 3))
        self.register_buffer("table_index", torch.randint(4, (60, 3)))

    def forward(self, images):
        x = self.relation(self.attention(images))
        clouds = psa.psa_attention(x, self.masks(x), 0, 3, 3).flatten(2).mT.unflatten(2, (2, 4))
        edges = points.Edges.from_neighbors(points.knn(self.xyz, self.xyz, 3)[0], 20)
        tables = {"table_index": self.table_index, "key_table": self.table}
        steps = torch.stack([points.edge_attention(c, c, c, edges, **tables) for c in clouds], 1)
        return self.lstm(steps.flatten(2))[0].square().mean()


def check_shared_statistics():
    """Clouds of unequal sizes. DDP's wrapper takes a SyncBatchNorm on a GPU only, so this sums by hand."""
    alone, rank = points.PointTransformerLayer(4, 8, 4, 5).double(), distributed.get_rank()
    shared = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone))
    xyz, x = torch.rand(30, 3).double(), torch.randn(30, 4).double()
    expected, own = alone([xyz, x, [12, 30]]), [slice(12), slice(12, 30)][rank]
    out = shared([xyz[own], x[own], None])
    for result in (expected, out):
        result.sin().sum().backward()
    for parameter in shared.parameters():
        distributed.all_reduce(parameter.grad)
    torch.testing.assert_close(out, expected[own])
    torch.testing.assert_close(*([p.grad for p in layer.parameters()] for layer in (alone, shared)))
    torch.testing.assert_close(shared.state_dict(), alone.state_dict())


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    alone, images = Model().double(), torch.randn(3, 4, 3, 4, 5).double()
    shared = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    optimizers = [torch.optim.SGD(model.parameters(), 0.5) for model in (alone, shared)]
    for batch in images:
        alone(batch).backward()
        shared(batch.chunk(distributed.get_world_size())[distributed.get_rank()]).backward()
        torch.testing.assert_close(
            *([p.grad for p in model.parameters()] for model in (alone, shared)), rtol=1e-9, atol=1e-14
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    check_shared_statistics()
    print("gradients match", flush=True)
    distributed.destroy_process_group()
