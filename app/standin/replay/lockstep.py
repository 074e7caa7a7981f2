"""The replay worker's stand-in for the exchange of tokens between a gang's experts.

As on GPUs, no rank finishes a step until every rank has begun it. So a dead or frozen rank stops
its whole gang.
"""

from dataclasses import astuple

import torch
from vllm.distributed import parallel_state

from app.sizing.step_time import Work


def exchange(work: Work, continues: bool) -> tuple[list[Work], bool]:
    """Every rank's work, and whether any of them continues work from the last step."""
    group = parallel_state.get_dp_group()
    own = [*astuple(work), continues]
    table = torch.zeros(group.world_size, len(own), dtype=torch.int64)
    table[group.rank_in_group] = torch.tensor(own, dtype=torch.int64)
    torch.distributed.all_reduce(table, group=group.cpu_group)
    rows = table.tolist()
    return [Work(*row[:-1]) for row in rows], any(row[-1] for row in rows)
