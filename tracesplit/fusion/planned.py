"""The memory and the time that a plan expects at each op of its passes."""

from typing import NamedTuple

from tracesplit.ir import Op
from tracesplit.ir.sizes import largest
from tracesplit.partitioner import Problem, Schedule, simulate
from tracesplit.reconstructor import Passes


class PlannedOp(NamedTuple):
    live_bytes: int
    """The bytes that are live just before the op, on the device that is fullest then."""
    seconds: float


def planned_ops(
    passes: Passes, problem: Problem, schedule: Schedule, timed: Problem
) -> dict[Op, PlannedOp]:
    """Describes the first op of each task. `timed` is the problem at the sizes of this call."""
    simulations = [simulate(part, schedule) for part in problem.by_pool or [problem]]

    def live_bytes(position: int) -> int:
        live = []
        for simulation in simulations:
            part = simulation.problem
            task = part.tasks[schedule.order[position]]
            moved = {new for old, new in task.reuses if (position, old) in simulation.reused}
            made = sum(part.sizes[storage] for storage in task.writes if storage not in moved)
            live.append(simulation.memory[position] - task.workspace - made)
        return largest(*live)

    return {
        op: PlannedOp(live_bytes(position), timed.tasks[schedule.order[position]].time)
        for position, op in enumerate(passes.starts)
    }
