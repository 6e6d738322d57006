"""Do the duties of process 1, which a container's command is given whether it wants them or not.

Linux hands it every orphan to reap, and drops each signal that it has no handler for. The command
runs in a child, so reaping cannot take an exit status that the command is waiting for.
"""

import os
import signal
from typing import NoReturn

PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
SI_KERNEL = 0x80


def leave_process_one() -> None:
    """Returns in a process that is not number 1. Call it before any thread starts."""
    if os.getpid() != 1:
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*PASSED_ON, signal.SIGCHLD})
    if command_id := os.fork():
        _stand_by(command_id)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _stand_by(command_id: int) -> NoReturn:
    while True:
        received = signal.sigwaitinfo({*PASSED_ON, signal.SIGCHLD})
        # A terminal sends Ctrl-C to the command too, and a second one would cut its drain short.
        is_ctrl_c = (received.si_signo, received.si_code) == (signal.SIGINT, SI_KERNEL)
        if received.si_signo in PASSED_ON and not is_ctrl_c:
            os.kill(command_id, received.si_signo)
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG):
            if ended.si_pid == command_id:
                os._exit(ended.si_status + 128 * (ended.si_code != os.CLD_EXITED))
