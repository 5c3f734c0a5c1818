"""Cutting a plan's episodes into the shards that children take one at a time."""

from latentmill.core.episode import EpisodeRef
from latentmill.pipeline.planning.plan import Plan

Shard = list[EpisodeRef]  # a text round has one shard, which is empty

MOST_FRAMES = 50_000
MOST_EPISODES = 500
SLOWEST = 4  # a child this many times slower than the others still finishes its shard in time
FINEST = 128  # the last shards are this fraction of a slot's work; smaller ones would only make more files


def cut(plan: Plan, slots: int) -> list[Shard]:
    """Shards of consecutive episodes. With several slots they shrink towards the end, so that all finish together."""
    costs = plan.costs()
    left = total = sum(costs.values())
    shards: list[Shard] = [[]]
    cost = frames = 0
    for ref in plan.episodes:
        share = max(left / SLOWEST, total / FINEST) / slots if slots > 1 else total
        if cost >= share or frames >= MOST_FRAMES or len(shards[-1]) >= MOST_EPISODES:
            shards.append([])
            left, cost, frames = left - cost, 0, 0
        shards[-1].append(ref)
        cost, frames = cost + costs[ref.id], frames + (ref.frames or 0)
    return shards


def label(shard: Shard) -> str:
    if not shard:
        return "text"
    return f"episode {shard[0].id}" if len(shard) == 1 else f"episodes {shard[0].id} to {shard[-1].id}"
