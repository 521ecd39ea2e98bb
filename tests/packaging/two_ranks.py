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
    print("gradients match", flush=True)
    distributed.destroy_process_group()
