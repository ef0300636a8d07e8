"""Every decision of the manager, as one state machine that does no I/O and reads no clock.

`Policy.step` takes one of `inputs`, or an event of the log, with the time. It returns `effects`, which the
manager carries out. Whatever comes of an effect is a later input.

| Module | Decides |
|---|---|
| `replicas` | When a replica gets a new supervisor, moves, is retired, or is added or sent away |
| `placement` | Which hosts a replica has, and when the scheduler is asked for another |
| `lighthouse` | When and where the lighthouse is replaced |
| `rollback` | How the run gets back before steps that are in doubt |
| `group` | The steps, restores and stop of a run that is one group, as under torchrun |
| `ending` | When the run is finished, stops or has failed |

A new way to recover is an input, a case for it in `machine`, and an effect. `Replicas.restart_all` gives
every replica new trainers without counting a failure.
"""

from viceroy.orchestrator.policy.budget import RestartBudget
from viceroy.orchestrator.policy.machine import Policy
from viceroy.orchestrator.policy.state import Host, Setup

__all__ = ["Host", "Policy", "RestartBudget", "Setup"]
