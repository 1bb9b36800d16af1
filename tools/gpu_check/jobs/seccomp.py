"""Refuses this process and its children one system call, as Docker's default profile does."""

import ctypes
import errno
import struct

_PIDFD_GETFD = 438
_SET_NO_NEW_PRIVS = 38
_SET_SECCOMP, _FILTER = 22, 2
# Classic BPF.
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_FAIL_WITH, _ALLOW = 0x0005_0000, 0x7FFF_0000


def refuse_pidfd_getfd() -> bool:
    """False if the kernel takes no filter."""
    # Each is an operation, the jumps if true and if false, and an operand.
    steps = [
        (_LOAD_WORD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 1, 0, _PIDFD_GETFD),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _FAIL_WITH | errno.EPERM),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    return bool(prctl(_SET_SECCOMP, ctypes.c_ulong(_FILTER), program) == 0)
