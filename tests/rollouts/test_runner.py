"""How a runner uses the source of its policies."""

import threading

from support.playing import Echo

from outrider import ScriptedPolicy
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts


def test_policies_are_leased_only_on_the_event_loop_since_a_pool_has_no_lock():
    threads = []

    class Watched(ScriptedPolicy):
        def lease(self):
            threads.append(threading.current_thread().name)
            return super().lease()

    with OpenEnvironment(Echo) as echo:
        Runner(echo, Watched(["7"]), Limits()).play(plan_rollouts(echo.tasks("test", 1), 2, 0))
    assert threads == ["outrider-loop"] * 2
