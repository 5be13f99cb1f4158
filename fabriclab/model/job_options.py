"""The options of a job, each declared once.

From a line here follow the command's flag, the keyword of `fabriclab.run`, the key in drills and job files,
and the key in a run folder's `run.json`. To add an option, declare it in its section, and read it where the
kind of job is made from its options.

A value stays as the user wrote it until that kind parses it, and None means that it was left out. Every
`--help` imports this module, so it imports only the standard library.
"""

import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict, assert_never, cast, get_type_hints

PathName = str | os.PathLike[str]


class Names(enum.Enum):
    """What an option's value names. A file's path leads from the folder of the file that gives it."""

    NO_FILE = enum.auto()
    FILE = enum.auto()
    BUILT_IN_OR_FILE = enum.auto()
    # A file, a folder, or what the names of several files start with.
    TRACE = enum.auto()


def is_python_file(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and str(value).endswith(".py")


def is_msccl_file(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and str(value).lower().endswith(".xml")


def is_algorithm_file(value: object) -> bool:
    return is_python_file(value) or is_msccl_file(value)


@dataclass(frozen=True)
class Option:
    # These two are for `--help`. An option without them has no flag of its own.
    metavar: str | None = None
    help: str | None = None
    # The spellings of its flag, where they do not follow from its name.
    flags: tuple[str, ...] = ()
    names: Names = Names.NO_FILE
    # The type of its parsed value in `run.json`.
    recorded_as: Any = str
    # Whether it holds keys and values. Its flag is then given once for each key.
    is_mapping: bool = False
    # Whether it is on or off. Its flag then takes no value.
    is_switch: bool = False

    def is_path(self, value: object) -> bool:
        match self.names:
            case Names.NO_FILE:
                return False
            case Names.FILE | Names.TRACE:
                return True
            case Names.BUILT_IN_OR_FILE:
                return is_algorithm_file(value)
            case _:
                assert_never(self.names)


class BuiltInOptions(TypedDict, total=False):
    """The options of a collective or a workload. Other kinds of job refuse them."""

    collective: Annotated[str | None, Option("NAME", "A built-in job, every element checked.  [allreduce]")]
    workload: Annotated[str | None, Option("NAME", "{workloads}.")]
    size: Annotated[int | str | None, Option("SIZE", "The whole buffer.  [1MiB]", recorded_as=int)]
    dtype: Annotated[str | None, Option("TYPE", "[u]int8/32/64 fp16 bf16 fp32 fp64 f8e4m3 f8e5m2.  [fp32]")]
    op: Annotated[str | None, Option("OP", "sum, prod, min, max or avg.  [sum]")]
    algo: Annotated[
        PathName | None,
        Option(
            "NAME",
            "switch, ring, tree, halving-doubling, direct, hierarchical, FILE.py or MSCCL's FILE.xml.  "
            "[by size and fabric]",
            names=Names.BUILT_IN_OR_FILE,
        ),
    ]
    root: Annotated[
        int | str | None, Option("RANK", "Of a reduce, broadcast, gather or scatter.  [0]", recorded_as=int)
    ]
    iters: Annotated[
        int | str | None,
        Option("N", "Repeat the collective or workload; each time is a step.", recorded_as=int),
    ]


class ProgramOption(TypedDict, total=False):
    """This one stands apart because `fabriclab.run` takes it by position. Python may give a function."""

    program: Annotated[
        object, Option("FILE.py", "Run its 'async def main(xpu)' on every rank.", names=Names.FILE)
    ]


class FileOptions(TypedDict, total=False):
    """The jobs that a file of data describes."""

    flows: Annotated[
        PathName | None,
        Option("FILE.csv", "Puts between ranks: src,dst,size and optionally start.", names=Names.FILE),
    ]
    trace: Annotated[
        PathName | None,
        Option("PREFIX_OR_FILE", "Replay a workload of Chakra, SimAI or ASTRA-sim.", names=Names.TRACE),
    ]
    trace_groups: Annotated[
        PathName | None, Option("FILE.json", "The ranks of a Chakra trace's groups.", names=Names.FILE)
    ]
    job: Annotated[
        PathName | Mapping[str, Any] | None,
        Option("FILE.yaml", "Several jobs at once, each on its own xPUs.", names=Names.FILE),
    ]


class LauncherOptions(TypedDict, total=False):
    """torchrun's flags for the variables and the logs of a script's ranks."""

    master_addr: Annotated[str | None, Option("HOST", "For MASTER_ADDR; nothing listens there.  [127.0.0.1]")]
    master_port: Annotated[int | str | None, Option("PORT", "For MASTER_PORT.  [29500]", recorded_as=int)]
    rdzv_id: Annotated[int | str | None, Option("ID", "For TORCHELASTIC_RUN_ID.  [none]")]
    role: Annotated[str | None, Option("NAME", "For ROLE_NAME.  [default]")]
    virtual_local_rank: Annotated[
        bool | None, Option(help="Every rank's LOCAL_RANK is 0.", recorded_as=bool, is_switch=True)
    ]
    log_dir: Annotated[PathName | None, Option("DIR", "Keep the ranks' logs in a new folder in this one.")]
    redirects: Annotated[
        int | str | None,
        Option(
            "STREAMS",
            "Write 1 (stdout), 2 (stderr) or 3 (both) to the logs; 0:1,1:3 is by local rank.",
            flags=("--redirects", "-r"),
        ),
    ]
    tee: Annotated[int | str | None, Option("STREAMS", "The same, and show them too.", flags=("--tee", "-t"))]
    local_ranks_filter: Annotated[
        int | str | Sequence[int] | None, Option("RANKS", "Show only these local ranks, such as 0,1.")
    ]
    duplicate_stdout_filters: Annotated[
        str | None, Option("TEXTS", "Copy the lines of --tee that have any of these to one file.")
    ]
    duplicate_stderr_filters: Annotated[str | None, Option("TEXTS", "The same for stderr.")]


class ScriptOptions(LauncherOptions, total=False):
    """The options of a PyTorch script, whose flags belong to `fabriclab torchrun`."""

    script: Annotated[PathName | None, Option(names=Names.FILE)]
    module: Annotated[str | None, Option()]
    args: Annotated[str | Sequence[object] | None, Option(recorded_as=list[str])]
    nproc_per_node: Annotated[
        int | str | None,
        Option(
            "N", "Ranks on each node.  [one for each xPU]", flags=("--nproc-per-node", "--nproc_per_node")
        ),
    ]
    nnodes: Annotated[
        int | str | None,
        Option("N|MIN:MAX", "Nodes, which are servers if the fabric has any.", recorded_as=int | str),
    ]
    max_restarts: Annotated[
        int | str | None,
        Option(
            "N",
            "After a failure, start again, with spares for dead xPUs.  [0]",
            flags=("--max-restarts", "--max_restarts"),
            recorded_as=int,
        ),
    ]
    restart_time: Annotated[str | None, Option("TIME", "What each restart takes to launch.  [0]")]
    as_gpu: Annotated[
        bool | None,
        Option(
            help="Show the script GPUs and NCCL, and run it on the CPU.", recorded_as=bool, is_switch=True
        ),
    ]
    compute_rate: Annotated[
        str | None, Option("RATE", "Charge computing at this rate, such as 100TFLOPS, or free.  [xpu.tflops]")
    ]
    host_clock: Annotated[
        bool | None,
        Option(help="Let the script read and sleep by the host's clocks.", recorded_as=bool, is_switch=True),
    ]
    start_date: Annotated[str | None, Option("DATE", "Where the script's calendar starts, in UTC.  [now]")]


class CommonOptions(TypedDict, total=False):
    """The options that are not tied to one kind of job."""

    params: Annotated[
        Mapping[str, Any] | None,
        Option("KEY=VALUE", "For a workload or a trace, or xpu.params.", flags=("--param",), is_mapping=True),
    ]
    ranks: Annotated[int | str | None, Option("N", "Use the first N xPUs.  [all]", recorded_as=int)]
    spares: Annotated[
        int | str | None,
        Option("N", "Hold N more xPUs in reserve, for shrink(replace=True).", recorded_as=int),
    ]
    spare_servers: Annotated[
        int | str | None, Option("N", "Hold N whole servers in reserve too.", recorded_as=int)
    ]


class RaceOptions(TypedDict, total=False):
    """The options that look for races. Beside a job file they hold for all its jobs."""

    races: Annotated[
        bool | None,
        Option(help="Fail on a race on a window or a tensor.", recorded_as=bool, is_switch=True),
    ]
    schedule: Annotated[
        str | None, Option("NAME", "hostile delays all that the guarantees let it, to show races.  [natural]")
    ]


class JobKeywords(BuiltInOptions, FileOptions, ScriptOptions, CommonOptions, RaceOptions, total=False):
    """The options that Python passes by keyword."""


class JobOptions(
    BuiltInOptions, ProgramOption, FileOptions, ScriptOptions, CommonOptions, RaceOptions, total=False
):
    """All that a user asks of one job."""


def options_in(section: type) -> dict[str, Option]:
    """The declarations of one of the classes above, by name and in their order."""
    hints = get_type_hints(section, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items()}


JOB_OPTIONS = options_in(JobOptions)


def flags_of(name: str) -> tuple[str, ...]:
    """The spellings of an option's flag, with the usual one first. It need not be a job's option."""
    declared = JOB_OPTIONS[name].flags if name in JOB_OPTIONS else ()
    return declared or ("--" + name.replace("_", "-"),)


def as_job_options(given: Mapping[str, Any]) -> JobOptions:
    """Types the keys of a command or a file, whose names have been checked against `JOB_OPTIONS`."""
    unknown = given.keys() - JOB_OPTIONS.keys()
    assert not unknown, unknown
    return cast(JobOptions, dict(given))
