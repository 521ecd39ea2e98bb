"""Train an LSTM to remember each episode's first symbol, with `reset` and with a loop over `nn.LSTMCell`."""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from nearops import rnn

STEPS, BATCH, SYMBOLS, UNITS = 64, 32, 8, 64


def make_batch(device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Give random symbols, where episodes begin, and the first symbol of each step's episode."""
    symbols, reset = torch.randint(SYMBOLS, (STEPS, BATCH)), torch.rand(STEPS, BATCH) < 0.1
    start = (torch.arange(STEPS)[:, None] * reset).cummax(0).values
    return (
        nn.functional.one_hot(symbols, SYMBOLS).float().to(device),
        reset.to(device),
        symbols.gather(0, start).to(device),
    )


def in_one_call(lstm: nn.Module, x: Tensor, reset: Tensor) -> Tensor:
    """Run the whole sequence at once."""
    return lstm(x, reset=reset)[0]


def step_by_step(cell: nn.Module, x: Tensor, reset: Tensor) -> Tensor:
    """Run it as reinforcement-learning code usually does."""
    state, outputs = [x.new_zeros(BATCH, UNITS)] * 2, []
    for step, keep in zip(x, ~reset[..., None], strict=True):
        state = cell(step, [part * keep for part in state])
        outputs.append(state[0])
    return torch.stack(outputs)


def train(
    kind: type[nn.Module], run: Callable[..., Tensor], updates: int, device: str
) -> tuple[list[float], float]:
    """Give the loss of each update, and the seconds that all but the first took."""
    torch.manual_seed(0)  # both kinds start from the same weights
    core, head = kind(SYMBOLS, UNITS).to(device), nn.Linear(UNITS, SYMBOLS).to(device)
    # Open forget gates and small steps keep training calm. Once it is chaotic, rounding parts any two runs.
    nn.init.constant_(list(core.parameters())[-1][UNITS : 2 * UNITS], 4)
    optimizer = torch.optim.Adam([*core.parameters(), *head.parameters()], 0.005)
    losses, times = [], []
    for _ in range(updates):
        x, reset, answer = make_batch(device)
        start = time.perf_counter()
        loss = nn.functional.cross_entropy(head(run(core, x, reset)).flatten(0, 1), answer.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    return losses, sum(times[1:])


def main() -> None:
    """Train both, and compare."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=100)
    updates = parser.parse_args().updates
    device = "cuda" if torch.cuda.is_available() and rnn.build_info().cuda else "cpu"
    ours, our_time = train(rnn.LSTM, in_one_call, updates, device)
    loop, loop_time = train(nn.LSTMCell, step_by_step, updates, device)
    print("update  nearops  nn.LSTMCell")
    for update in range(0, updates, max(updates // 10, 1)):
        print(f"{update:6}  {ours[update]:7.4f}  {loop[update]:7.4f}")
    print(f"last loss: {ours[-1]:.4f} and {loop[-1]:.4f}")
    print(f"time on {device}: {our_time:.2f} s, against {loop_time:.2f} s for the loop")


if __name__ == "__main__":
    main()
