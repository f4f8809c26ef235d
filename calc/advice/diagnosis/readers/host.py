"""The host's memory, its shared memory, its disks, and the ways to say that a process was killed."""

from collections.abc import Iterator
from dataclasses import replace

from calc.advice.diagnosis.failure import ON_GPU, Failure
from calc.advice.diagnosis.log import Log, size
from calc.advice.diagnosis.readers.common import on_host
from calc.core.notes import Note

_REFUSED = (
    r"defaultcpuallocator:(?:.{0,40}?you tried to allocate {size})?",
    r"unable to allocate {size} for an array",
    r"(?:std::bad_alloc|bad allocation)(?!.{0,30}?(?:cuda|out_of_memory))",
    r"mkl_malloc: failed to allocate",
    r"cannot allocate memory(?!in static tls)|paging file is too small|winerror 1455|os error 1455",
    r"arrowmemoryerror: (?:m|re)alloc of size {#size}",
    r"memory allocation of {size} failed",
    r"killed due to (?:the node running low on memory|memory pressure)",  # Ray
    r"crashed after using all available ram|notebook tried to allocate more memory than is available",
)
_SHARED = (
    r"insufficient shared memory|out of shared memory|unable to allocate shared memory",
    r"unable to (?:write to|mmap \d{1,20} bytes from|resize) file </torch_",
    r"dataloader worker \(pid\d{1,10}\).{0,30}?bus error",
    r"/dev/shm.{0,120}?no space left|no space left on device.{0,10}?/dev/shm",
    r"(?:semlock|shared_?memory).{0,300}?errno 28",
    r"(?:creating|extend|attaching to) (?:shared memory segment)? /dev/shm/nccl",
)
_DISK = (
    r"no space left on device|disk quota exceeded|not enough space on the disk"
    r"|resource_?exhausted(?:(?!oom|memory).){0,600}savev2"
)

_OOM_KILLER = (
    r"oom[-_]?kill(?!ed:?=?false|_?disable)|out of memory: kill|out_of_memory(?=0:125)|task\d{1,5}: out of memory"
    r"|exceeded (?:job|step)? memory limit|term_memlimit|container killed due to memory usage"
)
# A shell reports SIGKILL as 128 + 9, and Python as -9.
_KILLED = r"""(?x)
    \bKilled\b(?![ ]process) | SIGKILL | 9/KILL | signal:[ ]killed
    | (?m:^\s{0,20}(?:zsh:[ ]|\[\d\][ ].{0,20})?killed\b(?![ ]by))
    | (?i:
        (?: exit | return[_ ]?(?:code|value) | \b(?:code|status|rc|ret)(?![a-z]) ) [a-z_]{0,8}
        (?: [\s-]{1,3} (?:with|an?|non-?zero|exit|return|error|code|status|value|of|is|was) ){0,5}
        [\s:=('\[]{0,6} (?:137|-9) (?![.,:]?\d|\w)
        | \b(?:returned|error|errorlevel|(?:terminated|failed|died)[ ]with)[ ]137 (?![.,]?\d|\w|[ ][a-z])
        | \$\?\s{1,3}137\b
        | \bsig(?:nal)? [:=\s(]{0,3} (?:9|kill)\b
    )"""
_OTHER_KILLER = {
    r"due to time limit|term_runlimit|deadlineexceeded": "it ran out of time",
    r"due to preemption|was preempted": "it was preempted",
    r"failed liveness probe|liveness probe failed": "its liveness probe failed",
    r"oomkilled:?=?false": "Docker says that it was not for memory",
}
# A launcher kills the other ranks once one has failed.
_CLEARING_UP = (
    r"closing signal|forcefully exiting|killing subprocess|terminating (?:process|job|step)"
    r"|exited with exit code 1(?!\d)|exitcode:1(?!\d)|worker was killed"
)


def read(log: Log) -> Iterator[Failure]:
    for match in log.find(*_REFUSED):
        failure = on_host(match.start(), None, size(match))
        yield replace(failure, follows=("shared memory",)) if log.first("</torch_", match.start() - 80) else failure
    for match in log.find(r"(?<!outof)(?P<name>memoryerror)"):
        if log.as_written(match, "name") == "MemoryError":
            yield on_host(match.start(), None)
    for match in log.find(*_SHARED):
        headline = "The host's shared memory (/dev/shm) is full. Worker processes pass their batches through it."
        note = Note("Docker gives a container only 64 MiB of it, however much memory the host and the GPU have.")
        yield Failure(match.start(), "shared memory", headline, notes=(note,))
    for match in log.find(_DISK):
        headline = "This looks like a full disk, not a lack of memory."
        yield Failure(match.end(), "disk", headline, follows=("shared memory",))
    yield from _kills(log)


def _kills(log: Log) -> Iterator[Failure]:
    for_memory = [match.start() for match in log.find(_OOM_KILLER)]
    for position in for_memory:
        yield Failure(position, "host memory", "The system killed the process for lack of host memory, not GPU memory.")
    reason = None if for_memory else next((why for sign, why in _OTHER_KILLER.items() if log.first(sign)), None)
    for position in log.find_words(_KILLED):
        if reason:
            advice = ("See the scheduler's or the container's own log for what stopped it.",)
            failure = Failure(
                position, "not memory", f"The process was killed for another reason: {reason}.", advice=advice
            )
        else:
            headline = "The system killed the process, most likely for lack of host memory, not GPU memory."
            note = Note(
                "A GPU that is full raises an error. Exit code 137 is SIGKILL, which a person can send too.", True
            )
            failure = Failure(position, "host memory", headline, notes=(note,), follows=("host memory",))
        if log.first(_CLEARING_UP, position - 3000, position + len("killed")):
            failure = replace(failure, follows=(*ON_GPU, "host memory", "shared memory", "disk", "not memory"))
        yield failure
